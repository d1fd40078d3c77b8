"""The one primitive of a lazy tensor, which reads a rectangle into a buffer, and how such requests are served.

Rectangles address a tensor as a matrix. A vector is one column, so that a bias follows the rows of its weight, and a
stack of matrices is their rows end to end.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..common.errors import InputError
from . import kernels
from .dtypes import F32, FLOATS, Array, DType, largest, name_of
from .scratch import scratch

BLOCK_BYTES = 1 << 20
"""A block should stay in cache from its read to its cast, yet dwarf the Python that it takes."""


class Request(NamedTuple):
    """Asks for the rectangle of `out`'s shape at (`row`, `column`), rounded to `out`'s dtype."""

    tensor: Readable
    row: int
    column: int
    out: Array


class Readable:
    """A subclass either overrides `route`, to pass a request on, or `produce`, to make the values."""

    parents: Sequence[Readable] = ()
    """The tensors that its values come from."""
    unchecked = False
    """Whether `produce` returns outside data, in which NaN must be looked for."""
    expansion = 1
    """How many times larger its values are than what `produce` reads, so that it can still read a whole block."""

    def __init__(self, shape: Sequence[int], dtype: DType, parents: Sequence[Readable] = (), label: str = "") -> None:
        self.shape, self.rows, self.columns = as_matrix(tuple(shape))
        self.dtype = dtype
        self.parents = parents
        self.block_bytes: int = 0 if parents else BLOCK_BYTES
        """How much is best read at once."""
        for parent in parents:
            if parent.block_bytes > self.block_bytes:
                self.block_bytes = parent.block_bytes
        if label:
            self.label = label

    @functools.cached_property
    def label(self) -> str:
        """Where the values come from, for messages."""
        return next(filter(None, (parent.label for parent in self.parents)), "")

    def route(self, row: int, column: int, out: Array) -> Iterable[Request] | None:
        """The requests that fill `out`, which may have any dtype and row stride; None to use `produce`."""
        return None

    def produce(self, row: int, column: int, out: Array) -> None:
        """Fill `out`, which is contiguous, of this tensor's dtype and about a block in size."""
        raise NotImplementedError

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def nbytes(self) -> int:
        return self.rows * self.columns * self.dtype.itemsize

    def read_into(self, out: Array, row: int = 0, column: int = 0) -> None:
        read([Request(self, row, column, out)])

    def numpy(self, dtype: DType | None = None) -> Array:
        """All of the tensor, in memory. Slice it first, or use `blocks`, if it may be large."""
        out = np.empty((self.rows, self.columns), self.dtype if dtype is None else dtype)
        self.read_into(out)
        return out.reshape(self.shape)

    def blocks(self, dtype: DType = F32, block_bytes: int = 4 << 20) -> Iterator[tuple[int, Array]]:
        """Yield (first row, matrix) down the tensor. Each matrix is valid until the next."""
        step = max(1, min(self.rows, block_bytes // max(1, self.columns * dtype.itemsize)))
        with scratch((step, self.columns), dtype) as buffer:
            for row in range(0, self.rows, step):
                block = buffer[: self.rows - row]
                self.read_into(block, row)
                yield row, block

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {name_of(self.dtype)}{list(self.shape)} {self.label}>"


@functools.lru_cache(1024)
def as_matrix(shape: tuple[int, ...]) -> tuple[tuple[int, ...], int, int]:
    """The shape, its rows and its columns. A mixture has few shapes, and its many tensors share these objects."""
    shape = tuple(map(int, shape))
    return (shape, math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (shape, math.prod(shape), 1)


def ancestry(tensors: Iterable[Readable]) -> Iterator[Readable]:
    """`tensors`, and all that their values come from. Only one without parents may come more than once."""
    waiting, seen = list(tensors), set()
    while waiting:
        tensor = waiting.pop()
        if tensor not in seen:
            yield tensor
            if tensor.parents:
                seen.add(tensor)
                waiting += tensor.parents


def read(requests: Iterable[Request]) -> None:
    """Serve requests together. Those that end at the same rows of one tensor, as ranks' do, share a single read.

    Raises InputError for NaN, infinity and overflow, so that no path from a file to an output lacks that check.
    """
    pending = list(requests)[::-1]
    for tensor, row, column, out in pending:
        if not (0 <= row <= tensor.rows - out.shape[0] and 0 <= column <= tensor.columns - out.shape[1]):
            raise IndexError(f"{out.shape} at ({row}, {column}) lies outside {tensor}")
    shared: dict[tuple[int, int, int], list[Request]] = {}
    while pending:
        request = tensor, row, column, out = pending.pop()
        routed = tensor.route(row, column, out) if out.size else ()
        if routed is None:
            shared.setdefault((id(tensor), row, len(out)), []).append(request)
        else:
            pending.extend(list(routed)[::-1])
    for group in shared.values():
        _serve(group)


def _serve(group: list[Request]) -> None:
    tensor, first_row, _, first_out = group[0]
    left = min(request.column for request in group)
    width = max(request.column + request.out.shape[1] for request in group) - left
    step = min(len(first_out), max(1, tensor.block_bytes // (width * tensor.dtype.itemsize)))
    if len(group) == 1 and first_out.dtype == tensor.dtype and first_out.flags.c_contiguous:
        step *= tensor.expansion
        for start in range(0, len(first_out), step):
            block = first_out[start : start + step]
            tensor.produce(first_row + start, left, block)
            if tensor.unchecked and not kernels.is_finite(block):
                raise _not_finite(tensor, block, block.dtype)
        return
    with scratch((step, width), tensor.dtype) as buffer:
        for start in range(0, len(first_out), step):
            block = buffer[: len(first_out) - start]
            tensor.produce(first_row + start, left, block)
            for _, _, column, out in group:
                part = block[:, column - left : column - left + out.shape[1]]
                if not kernels.convert(part, out[start : start + step]):
                    raise _not_finite(tensor, part, out.dtype)


def _not_finite(tensor: Readable, values: Array, dtype: DType) -> InputError:
    label = tensor.label or "A computed tensor"
    with np.errstate(all="ignore"):
        peak = float(np.abs(values.astype(F32) if values.dtype in FLOATS and values.itemsize < 4 else values).max())
    if not math.isfinite(peak):
        return InputError(
            f"{label} holds {'NaN' if math.isnan(peak) else 'infinity'}. The file is damaged, or its training "
            "diverged: fetch it again, or use an earlier checkpoint."
        )
    return InputError(
        f"{label} holds a value of size {peak:g}, which overflows {name_of(dtype)} (largest: {largest(dtype):g}). "
        "Use --dtype bf16 or --dtype fp32."
    )
