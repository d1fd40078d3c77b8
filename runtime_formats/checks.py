"""Checks of what files hold only as a copy or as padding. A reader defers them, since loading reads no weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..common.errors import InputError
from ..tensors import kernels
from ..tensors.dtypes import F64, Array
from ..tensors.tensor import Tensor

AGAIN = "Export the model again."


@dataclass(frozen=True)
class Same:
    """That `copy`, which is left out, holds the values of `original`."""

    original: Tensor
    copy: Tensor
    advice: str = AGAIN

    def __call__(self) -> tuple[()]:
        for where in self._differences():
            original = self.original.label[:1].lower() + self.original.label[1:]
            raise InputError(
                f"{self.copy.label} must be a copy of {original}, but differs from it in {where}. {self.advice}"
            )
        return ()

    def _differences(self) -> Iterator[str]:
        if self.original.shape != self.copy.shape:
            yield "shape"
        for row, ours, theirs in differing_blocks(self.original, self.copy):
            yield f"row {row + np.argmax((kernels.bits(ours) != kernels.bits(theirs)).any(axis=1))}"


@dataclass(frozen=True)
class Zero:
    """That `tensor`, which is left out, holds only zeros."""

    tensor: Tensor
    fault: str = f"has padding that is not zero. {AGAIN}"

    def __call__(self) -> tuple[()]:
        if not is_zero(self.tensor):
            raise InputError(f"{self.tensor.label} {self.fault}")
        return ()


def is_zero(tensor: Tensor) -> bool:
    return not any(block.any() for _, block in tensor.blocks())


def differing_blocks(first: Tensor, second: Tensor) -> Iterator[tuple[int, Array, Array]]:
    """For tensors of one shape: (first row, both matrices) of each block in which any bit differs."""
    dtype = first.dtype if first.dtype == second.dtype else F64
    for (row, ours), (_, theirs) in zip(first.blocks(dtype), second.blocks(dtype), strict=True):
        if not np.array_equal(kernels.bits(ours), kernels.bits(theirs)):
            yield row, ours, theirs
