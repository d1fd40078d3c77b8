"""Tensors that lie in a file, and what they ask of that file."""

from __future__ import annotations

import functools
import io
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..common.errors import StorageError, damaged
from .dtypes import U8, Array, DType
from .reading import BLOCK_BYTES, as_matrix
from .scratch import scratch
from .tensor import Tensor


class ByteSource(ABC):
    """A file that threads can read at any offset. It can be pickled, so that other machines can read it too."""

    name: str
    """For messages. It holds no credentials."""
    size: int
    identity: str
    """Changes when the contents do."""
    block_bytes = BLOCK_BYTES
    """How much is best read at once."""

    @abstractmethod
    def read_into(self, out: memoryview, offset: int) -> None:
        """Fill all of `out`, or raise StorageError."""

    def read(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes: fewer at the end of the file."""
        out = bytearray(max(0, min(size, self.size - offset)))
        if out:
            self.read_into(memoryview(out), offset)
        return bytes(out)

    def changed(self) -> StorageError:
        return StorageError(f"{self.name} changed while it was being read. Run again once nothing writes to it.")

    def read_rows(self, out: Array, offset: int, stride: int) -> None:
        """Fill the rows of a byte matrix from every `stride` bytes of the file, reading across the gaps."""
        step = max(1, min(len(out), self.block_bytes // stride))
        with scratch((step, stride), U8) as buffer:
            for start in range(0, len(out), step):
                rows = out[start : start + step]
                span = (len(rows) - 1) * stride + out.shape[1]
                self.read_into(buffer.reshape(-1)[:span].data, offset + start * stride)
                np.copyto(rows, buffer[: len(rows), : out.shape[1]])


class Stored(Tensor):
    """Row-major, little-endian values from `offset` on. `row_stride`, in bytes, allows gaps between rows."""

    unchecked = True

    def __init__(
        self, source: ByteSource, offset: int, shape: Sequence[int], dtype: DType, name: str, row_stride: int = 0
    ) -> None:
        self.shape, self.rows, self.columns = as_matrix(tuple(shape))
        self.dtype, self.block_bytes = dtype, source.block_bytes
        self.source, self.offset, self.name, self._row_stride = source, offset, name, row_stride
        row_bytes = self.columns * dtype.itemsize
        end = offset + (self.rows - 1) * (row_stride or row_bytes) + row_bytes
        if end > source.size and self.size:
            cause = f"it has {source.size:,} bytes, but tensor {name} ends at byte {end:,}"
            raise damaged(source.name, cause, "cut short")

    @functools.cached_property
    def label(self) -> str:
        return f"Tensor {self.name} in {self.source.name}"

    @property
    def row_stride(self) -> int:
        return self._row_stride or self.columns * self.dtype.itemsize

    def __getitem__(self, key: int | slice | tuple[int | slice, slice]) -> Tensor:
        part = super().__getitem__(key)
        if len(self.shape) > 1 or not isinstance(key, slice):
            return part
        # A piece of a flat tensor stays a range of the file, so that it can still be reshaped at no cost.
        offset = self.offset + range(self.rows)[key].start * self.row_stride
        return self._view(offset, part.shape, self.row_stride)

    def reshape(self, *shape: int) -> Tensor:
        if shape == self.shape:
            return self
        if self.row_stride == self.columns * self.dtype.itemsize and math.prod(shape) == self.size:
            return self._view(self.offset, shape)
        return super().reshape(*shape)

    def retyped(self, shape: Sequence[int], dtype: DType) -> Stored:
        """The same bytes as values of another dtype. The rows must have no gaps."""
        view = Stored(self.source, self.offset, shape, dtype, self.name)
        view.parents = [self]
        return view

    def _view(self, offset: int, shape: Sequence[int], row_stride: int = 0) -> Stored:
        view = Stored(self.source, offset, shape, self.dtype, self.name, row_stride)
        view.parents = [self]
        return view

    def produce(self, row: int, column: int, out: Array) -> None:
        raw = out.view(U8)
        offset = self.offset + row * self.row_stride + column * self.dtype.itemsize
        if len(raw) == 1 or raw.shape[1] == self.row_stride:
            self.source.read_into(raw.reshape(-1).data, offset)
        else:
            self.source.read_rows(raw, offset, self.row_stride)


class HeldFile(ByteSource):
    """A file whose bytes are in memory."""

    def __init__(self, data: bytes, name: str, identity: str) -> None:
        self._data, self.name, self.size, self.identity = data, name, len(data), identity

    def read_into(self, out: memoryview, offset: int) -> None:
        out[:] = memoryview(self._data)[offset : offset + len(out)]


class Stream(io.RawIOBase):
    """A ByteSource as a file object."""

    def __init__(self, source: ByteSource) -> None:
        self.source, self.position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self.position, self.source.size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self.source.read(self.position, len(buffer))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)
