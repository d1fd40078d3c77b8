"""What data says about the inputs of a model's matrices. It is lazy, so a plan is made before any data is run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..tensors.compose import from_array
from ..tensors.dtypes import F32, Array
from ..tensors.measured import Measured
from ..tensors.tensor import Tensor
from .grid import Grid
from .policy import Linear
from .quantized_tensor import QuantizedTensor

HEAD = "head.weight"
"""The name of the lm_head's input, also where the head is tied to the embedding."""
LOOKUP_WEIGHT = 0.3
"""An error in a tied head also spoils an embedding. That counts in every column, by this share of the mean input."""
LEAST_TOKENS = 32
"""A matrix that fewer reach, such as a rare expert's, is searched as it would be without data."""
_HALF_TRUSTED_TOKENS = 64
"""The importance of so many tokens is drawn halfway towards being even, lest they mislead a search."""


@dataclass(frozen=True)
class Statistics:
    """What an algorithm may know of a matrix besides its weights."""

    shared_peak: Tensor | None = None
    """The largest magnitude in all the matrices that must have the same scale as this one."""
    importance: Tensor | None = None
    """The mean square of each column's input, as [matrices in the stack or 1, columns]. Zeros mean no data."""


class Importance(NamedTuple):
    """The mean square of each input of one canonical matrix, and the number of tokens that reached it."""

    mean_squares: Array
    tokens: int


@dataclass(frozen=True)
class Measurements:
    """What --calibrate measures, or a file supplies. A name is that of the canonical matrix whose input it was."""

    ranges: Callable[[], Mapping[str, float]] | None = None
    """Gives the largest magnitude of each input, and of the kv cache as "layers.N.attn.k" and ".v"."""
    importance: Callable[[str], Importance | None] | None = None
    """Gives None for a matrix that no token reached."""
    defer_gptq: Callable[[Linear, Grid, Statistics], QuantizedTensor | None] | None = None
    """Gives a matrix whose codes calibration will choose, or None if it will have no Hessian for it."""

    def peak(self, names: Sequence[str]) -> Tensor:
        """The largest magnitude among the inputs of `names`."""
        ranges = self.ranges
        assert ranges
        return Measured(lambda: max(ranges()[name] for name in names), f"The calibrated range of {names[0]}")

    def importance_of(self, linear: Linear) -> Tensor | None:
        """For `Statistics.importance`."""
        if self.importance is None or not linear.inputs:
            return None
        return _LazyImportance(self.importance, linear)


class _LazyImportance(Tensor):
    def __init__(self, lookup: Callable[[str], Importance | None], linear: Linear) -> None:
        self._lookup, self._names, self._order = lookup, linear.distinct_inputs, linear.column_order
        self._even = LOOKUP_WEIGHT if linear.is_looked_up else 0
        super().__init__((len(self._names), linear.weight.columns), F32, label=f"The importance of {linear.name}")

    def produce(self, row: int, column: int, out: Array) -> None:
        for name, line in zip(self._names[row:], out, strict=False):
            found = self._lookup(name)
            line[...] = 0
            if found and found.tokens >= LEAST_TOKENS:
                line[...] = self._smoothed(found)[column : column + len(line)]

    def _smoothed(self, found: Importance) -> Array:
        squares = found.mean_squares if self._order is None else found.mean_squares[self._order]
        share = 1 / (1 + (found.tokens / _HALF_TRUSTED_TOKENS) ** 2)
        return np.asarray((1 - share) * squares + (share + self._even) * squares.mean())

    def __reduce__(self) -> tuple[Any, ...]:
        """Other machines get the numbers alone."""
        return from_array, (self.numpy(),)
