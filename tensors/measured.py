"""Single numbers that take a pass over the weights, or a calibration, and so are found once and then kept."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import kernels
from .dtypes import BF16, F16, F32, Array
from .tensor import Tensor


class Measured(Tensor):
    """One fp32 number. An export finds all of these before it writes, so that no piece has to."""

    unchecked = True

    def __init__(self, measure: Callable[[], float], label: str = "") -> None:
        super().__init__((), F32, label=label)
        self._measure: Callable[[], float] | None = measure
        self._value, self._lock = 0.0, threading.Lock()

    def value(self) -> float:
        with self._lock:
            if self._measure:
                self._value, self._measure = self._measure(), None
            return self._value

    def produce(self, row: int, column: int, out: Array) -> None:
        out[...] = self.value()

    def __reduce__(self) -> tuple[Any, ...]:
        """Other machines get the number alone."""
        return Measured, (self.value().__float__, self.label)


def peak_of(matrices: Sequence[Tensor]) -> Measured:
    """The largest magnitude in any of them."""
    return Measured(lambda: max(map(_peak, matrices)), matrices[0].label)


def _peak(matrix: Tensor) -> float:
    blocks = matrix.blocks(matrix.dtype if matrix.dtype in (F16, BF16) else F32, matrix.block_bytes)
    return max((float(np.max(kernels.peaks(block, matrix.columns))) for _, block in blocks), default=0.0)
