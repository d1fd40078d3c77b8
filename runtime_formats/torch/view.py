"""A tensor as torch stores it: any offset and any strides into a storage that others may share."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np

from ...tensors.dtypes import Array, DType
from ...tensors.reading import Request
from ...tensors.stored import ByteSource, Stored
from ...tensors.tensor import Tensor


class View(Tensor):
    """`offset` and `strides` count elements. The direct form is made on first use, as the name is known only later."""

    def __init__(
        self, storage: ByteSource, dtype: DType, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> None:
        super().__init__(shape, dtype)
        self.storage, self.offset, self.strides, self.name = storage, offset, strides, ""
        self.block_bytes = storage.block_bytes

    def christen(self, name: str) -> None:
        """Tied tensors keep their first name."""
        if not self.name:
            self.name, self.label = name, f"Tensor {name} in {self.storage.name}"

    @property
    def end(self) -> int:
        """How many bytes the storage must have."""
        last = self.offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if self.size else 0

    @functools.cached_property
    def _direct(self) -> Tensor | None:
        """The same values by long reads, where the strides allow that."""
        shape, strides = self.shape, self.strides
        if self.size == 0 or self._is_contiguous():
            return self._stored(shape, 0)
        if len(shape) == 1 and strides[0]:
            return self._stored(shape, strides[0])
        if len(shape) == 2 and strides[1] == 1 and strides[0] >= shape[1]:
            return self._stored(shape, strides[0])
        if len(shape) == 2 and strides[0] == 1 and strides[1] >= shape[0]:
            return self._stored(shape[::-1], strides[1]).T
        return None

    def _is_contiguous(self) -> bool:
        expected = 1
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if size > 1 and stride != expected:
                return False
            expected *= size
        return True

    def _stored(self, shape: tuple[int, ...], row_stride: int) -> Tensor:
        width = self.dtype.itemsize
        stored = Stored(self.storage, self.offset * width, shape, self.dtype, self.name, row_stride * width)
        stored.parents = [self]
        return stored

    def _item(self, index: int) -> View:
        item = View(self.storage, self.dtype, self.offset + index * self.strides[0], self.shape[1:], self.strides[1:])
        item.christen(self.name)
        return item

    def route(self, row: int, column: int, out: Array) -> Iterable[Request]:
        if self._direct is not None:
            return [Request(self._direct, row, column, out)]
        if len(self.shape) == 1:  # one value, repeated
            self._item(0).read_into(out[:1])
            out[1:] = out[0]
        elif len(self.shape) == 2:
            for index, line in enumerate(out, row):
                self._item(index).read_into(line[:, np.newaxis], column)
        else:
            height = self.rows // self.shape[0]
            for top in range(row - row % height, row + len(out), height):
                begin = max(top, row)
                self._item(top // height).read_into(out[begin - row : top + height - row], begin - top, column)
        return ()

    # Passing these on lets a piece of a flat tensor be read straight from the file, and two transposes cancel.

    def __getitem__(self, key: int | slice | tuple[int | slice, slice]) -> Tensor:
        return super().__getitem__(key) if self._direct is None else self._direct[key]

    def reshape(self, *shape: int) -> Tensor:
        return super().reshape(*shape) if self._direct is None else self._direct.reshape(*shape)

    @property
    def T(self) -> Tensor:
        return super().T if self._direct is None else self._direct.T
