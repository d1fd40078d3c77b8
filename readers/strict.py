"""What the readers of our own targets share: they accept nothing that a real loader would pass over in silence."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from ..canonical import kernels
from ..canonical.config import Shape
from ..canonical.dtypes import DType, name_of
from ..canonical.errors import InputError, listing
from ..canonical.tensor import Tensor

AGAIN = "Export the model again."


class Inventory:
    """The tensors of a file, each of which must be claimed once, with the right shape and dtype."""

    def __init__(self, tensors: Mapping[str, Tensor], origin: str) -> None:
        self._left, self.origin = dict(tensors), origin

    def peek(self, name: str) -> Tensor | None:
        return self._left.get(name)

    def claim(self, name: str, shape: Shape, dtypes: Collection[DType]) -> Tensor:
        if name not in self._left:
            raise InputError(f"{self.origin} lacks the tensor {name}, which its config calls for. {AGAIN}")
        tensor = self._left.pop(name)
        if tensor.shape != shape:
            raise InputError(
                f"{tensor.label} has shape {list(tensor.shape)}, but the config implies {list(shape)}. {AGAIN}"
            )
        if tensor.dtype not in dtypes:
            wanted = " or ".join(sorted(map(name_of, dtypes)))
            raise InputError(f"{tensor.label} is {name_of(tensor.dtype)}, but must be {wanted}. {AGAIN}")
        return tensor

    def finish(self) -> None:
        if self._left:
            raise InputError(
                f"{self.origin} holds tensors that its config has no place for, and that would be lost: "
                f"{listing(self._left)}. Correct the config, or export the model again."
            )


@dataclass(frozen=True)
class Same:
    """A deferred check that `copy` holds the values of `original`."""

    original: Tensor
    copy: Tensor

    def __call__(self) -> tuple[()]:
        dtype = self.original.dtype
        for (row, first), (_, second) in zip(self.original.blocks(dtype), self.copy.blocks(dtype), strict=True):
            differs = kernels.bits(first) != kernels.bits(second)
            if differs.any():
                raise InputError(
                    f"{self.copy.label} must be a copy of {self.original.label[:1].lower()}{self.original.label[1:]}, "
                    f"but differs from it in row {row + np.argmax(differs.any(axis=1))}. {AGAIN}"
                )
        return ()


@dataclass(frozen=True)
class Padding:
    """A deferred check that `tensor` holds only zeros."""

    tensor: Tensor

    def __call__(self) -> tuple[()]:
        if not is_zero(self.tensor):
            raise InputError(f"{self.tensor.label} has padding that is not zero. {AGAIN}")
        return ()


def is_zero(tensor: Tensor) -> bool:
    return not any(block.any() for _, block in tensor.blocks())
