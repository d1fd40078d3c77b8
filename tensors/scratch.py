"""Temporary buffers that each thread reuses, since fresh memory costs a page fault for every 4 kB."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from .dtypes import U8, Array, DType

PAGE = 4096


class _Buffers(threading.local):
    def __init__(self) -> None:
        self.idle: list[Array] = []


_buffers = _Buffers()


@contextmanager
def scratch(shape: tuple[int, ...], dtype: DType) -> Iterator[Array]:
    """Lend an uninitialised, contiguous array that starts on a page boundary."""
    size = math.prod(shape) * dtype.itemsize
    buffer = _buffers.idle.pop() if _buffers.idle else None
    if buffer is None or len(buffer) < size:
        buffer = np.empty(size + PAGE, U8)
        buffer = buffer[-buffer.ctypes.data % PAGE :]
    try:
        yield buffer[:size].view(dtype).reshape(shape)
    finally:
        _buffers.idle.append(buffer)
