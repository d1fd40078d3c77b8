"""Hessians, made one at a time from a layer's inputs, which wait in a file.

A layer of 256 experts may have 53 GB of Hessians, but its inputs take only 2 GB for 16,000 tokens.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from ..storage import disk
from ..storage.stopping import check_stop
from ..tensors import bf16_products, kernels
from ..tensors.arrays import to_device, widened, zeros
from ..tensors.compose import concat
from ..tensors.dtypes import BF16, F32, U8, Array
from ..tensors.stored import ByteSource, Stored
from .cache import writing_cache

TOKENS_AT_ONCE = 1024
_ROWS = 384
_ROWS_ON_A_DEVICE = 4096


class Chunk(NamedTuple):
    """The inputs that one sequence gave a matrix. Sorted, they are in an order that threads have no say in."""

    crc32: int
    tokens: int
    offset: int


class InputsFile:
    """They are stored in bf16. That error is far below the damping that GPTQ adds."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._size = 0
        self._lock = threading.Lock()
        with writing_cache():
            path.write_bytes(b"")

    def append(self, x: Array) -> Chunk:
        rounded = np.empty(x.shape, BF16)
        kernels.convert(np.ascontiguousarray(x), rounded)
        data = rounded.view(U8).reshape(-1).data
        with self._lock:
            offset = self._size
            self._size += len(data)
        with writing_cache(), disk.opened(self.path, os.O_WRONLY) as descriptor:
            disk.write_at(descriptor, data, offset)
        return Chunk(crc32(data), len(x), offset)


def hessian_of(
    file: ByteSource, chunks: Sequence[Chunk], columns: int, order: Sequence[int], device: str | None, pool: Executor
) -> Array:
    """The sum of x^T x over the chunks' tokens, in fp32, with the columns in `order` if that is not empty."""
    hessian = zeros((columns, columns), like=to_device(np.empty(0, F32), device))
    step = _ROWS_ON_A_DEVICE if device else _ROWS
    # Only the lower half is computed, the longest strips first.
    strips = [slice(top, min(top + step, columns)) for top in reversed(range(0, columns, step))]
    each_strip = map if device else pool.map
    for x in _batches(file, chunks, columns):
        if order:
            x = np.take(x, order, axis=1)
        if bf16_products.AVAILABLE and not device:
            by_column = np.zeros((columns, len(x) + len(x) % 2), BF16)
            kernels.transpose(x, by_column[:, : len(x)])
            add = functools.partial(_add_in_bf16, hessian, by_column, bf16_products.packed(by_column))
        else:
            add = functools.partial(_add_in_fp32, hessian, widened(to_device(x, device)))
        list(each_strip(add, strips))
        del add  # It holds a copy of the batch.
    list(each_strip(functools.partial(_mirror, hessian), strips))
    return hessian


def _batches(file: ByteSource, chunks: Sequence[Chunk], columns: int) -> Iterator[Array]:
    """Each is valid until the next."""
    inputs = concat([Stored(file, chunk.offset, (chunk.tokens, columns), BF16, "inputs") for chunk in chunks])
    return (batch for _, batch in inputs.blocks(BF16, TOKENS_AT_ONCE * columns * BF16.itemsize))


def _add_in_bf16(hessian: Array, by_column: Array, packed: Array, rows: slice) -> None:
    check_stop()
    bf16_products.add_product(hessian[rows, : rows.stop], by_column[rows], packed)


def _add_in_fp32(hessian: Array, x: Array, rows: slice) -> None:
    check_stop()
    hessian[rows, : rows.stop] += x[:, rows].T @ x[:, : rows.stop]


def _mirror(hessian: Array, rows: slice) -> None:
    left, above = hessian[rows, : rows.start], hessian[: rows.start, rows]
    if isinstance(hessian, np.ndarray):
        kernels.transpose(left, above)
    else:
        above[...] = left.T
