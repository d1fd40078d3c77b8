"""The lazy tensor, which is immutable, and the views that its methods make. None of them reads a value."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

import numpy as np

from . import kernels
from .dtypes import F32, Array, DType
from .reading import Readable, Request, read
from .scratch import scratch


class Tensor(Readable):
    def __getitem__(self, key: int | slice | tuple[int | slice, slice]) -> Tensor:
        """An index or a range of the first axis, and for a matrix a range of columns too."""
        return _select(self, *(key if isinstance(key, tuple) else (key,)))

    def reshape(self, *shape: int) -> Tensor:
        return _reshape(self, shape)

    @property
    def T(self) -> Tensor:
        return Transposed(self)

    def take(self, rows: Sequence[int] | Array) -> Tensor:
        """The given rows, in the given order."""
        return Taken(self, np.asarray(rows, np.intp))

    def astype(self, dtype: DType) -> Tensor:
        """Round to nearest even. Reading fails if a value overflows."""
        return self if dtype == self.dtype else Cast(self, dtype)

    def map(self, function: Callable[[Array], Array]) -> Tensor:
        """Apply an element-wise function in fp32."""
        return Mapped(self, function)


class Slice(Tensor):
    """A rectangle of another tensor. It only shifts requests, so the slice reaches the file."""

    def __init__(self, parent: Tensor, row: int, column: int, shape: tuple[int, ...]) -> None:
        super().__init__(shape, parent.dtype, [parent])
        self.parent, self.row, self.column = parent, row, column

    def route(self, row: int, column: int, out: Array) -> Iterable[Request]:
        return [Request(self.parent, self.row + row, self.column + column, out)]


def _select(tensor: Tensor, first: int | slice, columns: slice | None = None) -> Tensor:
    count, *rest = tensor.shape
    if isinstance(first, int):
        start = range(count)[first]
        item = _reshape(_select(tensor, slice(start, start + 1)), tuple(rest))
        return item if columns is None else _select(item, columns)
    rows = range(count)[first]
    kept = range(tensor.columns)[columns or slice(None)]
    if rows.step != 1 or kept.step != 1 or (columns is not None and len(rest) != 1):
        raise IndexError(f"cannot slice {tensor} by [{first}, {columns}]")
    shape = (len(rows), *rest) if columns is None else (len(rows), len(kept))
    return tensor if shape == tensor.shape else Slice(tensor, rows.start * math.prod(rest[:-1]), kept.start, shape)


class Reshaped(Tensor):
    """The same values in row-major order, in rows of another length."""

    def __init__(self, parent: Tensor, shape: tuple[int, ...]) -> None:
        super().__init__(shape, parent.dtype, [parent])
        self.parent = parent

    def produce(self, row: int, column: int, out: Array) -> None:
        if out.shape[1] == self.columns:
            read(self._run(row * self.columns, out.reshape(-1)))
        else:
            read(
                request
                for index, line in enumerate(out, row)
                for request in self._run(index * self.columns + column, line)
            )

    def _run(self, start: int, flat: Array) -> Iterable[Request]:
        """Consecutive values: the end of one row of the parent, whole rows, and the start of another."""
        width = self.parent.columns
        head = min(-start % width, len(flat))
        tail = head + (len(flat) - head) // width * width
        for begin, end in ((0, head), (head, tail), (tail, len(flat))):
            if end > begin:
                part = flat[begin:end].reshape(-1, min(width, end - begin))
                yield Request(self.parent, *divmod(start + begin, width), part)


def _reshape(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if math.prod(shape) != tensor.size or min(shape, default=0) < 0:
        raise ValueError(f"cannot reshape {tensor} to {shape}")
    same_rows = Slice(tensor, 0, 0, shape)
    return same_rows if same_rows.columns == tensor.columns else Reshaped(tensor, shape)


class Transposed(Tensor):
    STRIP_BYTES = 16 << 20
    """Each row of the result is a column of the source, so only many rows at once make reads of a fair length."""

    def __init__(self, parent: Tensor) -> None:
        if len(parent.shape) != 2:
            raise ValueError(f"cannot transpose {parent}")
        super().__init__(parent.shape[::-1], parent.dtype, [parent])
        self.parent = parent
        self.block_bytes = max(self.block_bytes, self.STRIP_BYTES)

    @property
    def T(self) -> Tensor:
        return self.parent

    def route(self, row: int, column: int, out: Array) -> Iterable[Request]:
        height, width = out.shape
        step = min(width, max(64, self.parent.block_bytes // (height * out.itemsize) // 32 * 32))
        with scratch((step, height), out.dtype) as buffer:
            for start in range(0, width, step):
                block = buffer[: width - start]
                self.parent.read_into(block, column + start, row)
                kernels.transpose(block, out[:, start : start + step])
        return ()


class Taken(Tensor):
    def __init__(self, parent: Tensor, rows: Array) -> None:
        if len(parent.shape) > 2 or (len(rows) and not 0 <= rows.min() <= rows.max() < parent.rows):
            raise IndexError(f"cannot take those rows of {parent}")
        super().__init__((len(rows), *parent.shape[1:]), parent.dtype, [parent])
        self.parent, self.order = parent, rows

    def route(self, row: int, column: int, out: Array) -> Iterable[Request]:
        step = max(1, 4 * self.block_bytes // out[0].nbytes)
        scattered: list[Request] = []
        for start in range(0, len(out), step):
            block = out[start : start + step]
            wanted = self.order[row + start : row + start + len(block)]
            low, span = int(wanted.min()), int(np.ptp(wanted)) + 1
            if span > 2 * step:
                scattered += [Request(self.parent, int(at), column, block[i : i + 1]) for i, at in enumerate(wanted)]
                continue
            with scratch((span, out.shape[1]), out.dtype) as nearby:
                self.parent.read_into(nearby, low, column)
                np.take(kernels.bits(nearby), wanted - low, axis=0, out=kernels.bits(block), mode="clip")
        return scattered


def _of_parent(name: str) -> Any:
    return property(attrgetter(f"parent.{name}"))


class Cast(Tensor):
    """It stores only what differs from its parent, since a large mixture has hundreds of thousands."""

    shape = _of_parent("shape")
    rows = _of_parent("rows")
    columns = _of_parent("columns")
    block_bytes = _of_parent("block_bytes")

    def __init__(self, parent: Tensor, dtype: DType) -> None:
        self.parent, self.dtype = parent, dtype

    @property
    def parents(self) -> Sequence[Readable]:  # type: ignore[override]
        return (self.parent,)

    def route(self, row: int, column: int, out: Array) -> Iterable[Request] | None:
        # A request in a third dtype must not skip this rounding.
        return [Request(self.parent, row, column, out)] if out.dtype == self.dtype else None

    def produce(self, row: int, column: int, out: Array) -> None:
        self.parent.read_into(out, row, column)


class Mapped(Tensor):
    def __init__(self, parent: Tensor, function: Callable[[Array], Array]) -> None:
        super().__init__(parent.shape, F32, [parent])
        self.parent, self.function = parent, function

    def produce(self, row: int, column: int, out: Array) -> None:
        self.parent.read_into(out, row, column)
        out[...] = self.function(out)


class Recoded(Tensor):
    """An element-wise function of tensors of one shape, in their own dtypes where `Tensor.map` would widen them."""

    def __init__(self, parent: Tensor, dtype: DType, function: Callable[..., Array], *others: Tensor) -> None:
        super().__init__(parent.shape, dtype, [parent, *others])
        self.function = function

    def produce(self, row: int, column: int, out: Array) -> None:
        with ExitStack() as stack:
            blocks = [stack.enter_context(scratch(out.shape, each.dtype)) for each in self.parents]
            read(Request(each, row, column, block) for each, block in zip(self.parents, blocks, strict=True))
            np.copyto(out, self.function(*blocks), casting="unsafe")
