"""Infinity in a weight is damage. In a clipping bound or a mask it means that there is no limit."""

from __future__ import annotations

from collections.abc import Mapping

from ...tensors.dtypes import Array
from ...tensors.tensor import Tensor

_BOUNDS = ("_min", "_max", "mask", "masked_bias")


def with_bounds_unchecked(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    bounds = {name: _Unchecked(each) for name, each in tensors.items() if name.endswith(_BOUNDS) and each.unchecked}
    return {**tensors, **bounds} if bounds else tensors


class _Unchecked(Tensor):
    def __init__(self, stored: Tensor) -> None:
        super().__init__(stored.shape, stored.dtype, [stored])
        self.stored = stored

    def produce(self, row: int, column: int, out: Array) -> None:
        self.stored.produce(row, column, out)
