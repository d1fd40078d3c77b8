"""What calibration finds. All of it is lazy, so a plan is made before any data is run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..tensors.measured import Measured
from ..tensors.tensor import Tensor


@dataclass(frozen=True)
class Statistics:
    """What an algorithm may know of a matrix besides its weights."""

    shared_peak: Tensor | None = None
    """The largest magnitude in all the matrices that must have the same scale as this one."""


@dataclass(frozen=True)
class Ranges:
    """The largest magnitudes that calibration saw."""

    measure: Callable[[], Mapping[str, float]] = dict
    """Gives them by the name of the matrix whose input it was, and as "layers.N.attn.k" and ".v" for the cache.

    The default is no data at all, which is enough to plan with.
    """

    def peak(self, names: Sequence[str]) -> Tensor:
        """The largest among `names`."""
        return Measured(lambda: max(self.measure()[name] for name in names), f"The calibrated range of {names[0]}")
