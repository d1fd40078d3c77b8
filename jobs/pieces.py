"""Cutting a plan into pieces, and making the bytes of one.

A piece is the same range of bytes in each file of a lockstep group. Pieces are independent and repeatable, so threads,
resuming, multipart uploads and many machines are only ways to schedule them.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from zlib_ng.zlib_ng import crc32

from ..common.arithmetic import ceil_div
from ..runtime_formats.plan import Late, OutputFile, Packed, Segment
from ..tensors.dtypes import U8, Array
from ..tensors.reading import Readable, Request, read
from ..tensors.scratch import PAGE, scratch
from ..tensors.stored import Stored
from ..tensors.tensor import Slice, Taken, Tensor

PIECE_BYTES = 8 << 20
"""Across all files of a piece. A thread holds one piece at a time."""
SPAN_UNIT = 1 << 20
"""Spans are multiples of this, which suits direct I/O on any device."""
MOST_READ_BYTES = 256 << 20
"""By one piece. A megabyte of quantisation scales stands for gigabytes of weights, too much for one thread."""


class Sink(Protocol):
    """Takes the bytes of a piece, from any thread. It can be pickled, so that other machines can write too."""

    def write(self, name: str, offset: int, data: memoryview) -> str:
        """Store `data`, which starts on a page boundary in memory. Returns what the storage needs to be told later."""


class Discard:
    """The sink of a pass that is made only for its checksums."""

    def write(self, name: str, offset: int, data: memoryview) -> str:
        return ""


class Receipt(NamedTuple):
    """What remains of a written piece, for each of its files."""

    checksums: Sequence[Sequence[int]]
    """The CRC-32 of each fragment."""
    tokens: Sequence[str]
    """From `Sink.write`."""


class Fragment(NamedTuple):
    """Bytes `begin` to `end` of a file's segment."""

    position: int
    segment: Segment
    begin: int
    end: int


@dataclass(frozen=True, eq=False)
class Piece:
    files: Sequence[OutputFile]
    offset: int
    span: int

    def length_in(self, file: OutputFile) -> int:
        return min(self.span, file.size - self.offset)

    @property
    def size(self) -> int:
        return sum(map(self.length_in, self.files))

    def fragments(self, file: OutputFile) -> Iterator[Fragment]:
        offsets, stop = file.offsets, self.offset + self.length_in(file)
        for position in range(bisect.bisect_right(offsets, self.offset) - 1, bisect.bisect_left(offsets, stop)):
            start = offsets[position]
            begin, end = max(self.offset, start) - start, min(stop, offsets[position + 1]) - start
            yield Fragment(position, file.segments[position], begin, end)

    def write(self, sink: Sink) -> Receipt:
        """Make the piece's bytes, with zeros for late segments, and hand them to `sink`."""
        fragments = [list(self.fragments(file)) for file in self.files]
        # Tensors are read in whole rows, which may overhang the piece at either end.
        margin = _round_up(max((_row_bytes(part.segment) for parts in fragments for part in parts), default=0), PAGE)
        longest = _round_up(max(map(self.length_in, self.files)), PAGE)
        with scratch((len(self.files), longest + 2 * margin), U8) as buffers:
            read(request for row, parts in zip(buffers, fragments, strict=True) for request in _lay(parts, row, margin))
            checksums, tokens = [], []
            for file, buffer, parts in zip(self.files, buffers, fragments, strict=True):
                data = buffer[margin : margin + self.length_in(file)].data
                checksums.append([crc32(data[at : at + part.end - part.begin]) for at, part in _placed(parts, 0)])
                tokens.append(sink.write(file.name, self.offset, data))
        return Receipt(checksums, tokens)


Schedule = Callable[[Mapping[int, Piece], Sink], Iterator[tuple[int, Receipt]]]
"""Writes numbered pieces, and yields each one's receipt as it finishes. Closing the iterator stops the work."""


def cut(files: Sequence[OutputFile], least_span: Callable[[int], int] = lambda size: 0) -> list[Piece]:
    """The pieces of a plan. `least_span` gives the shortest write that the storage allows in a file of some size."""
    groups: dict[object, list[OutputFile]] = {}
    for file in files:
        groups.setdefault(file.lockstep or file, []).append(file)
    pieces = []
    for group in groups.values():
        size = max(file.size for file in group)
        blocks = (part.block_bytes for file in group for part in file.segments if isinstance(part, Tensor))
        span = _round_up(max(max(PIECE_BYTES, *blocks, 0) // len(group), least_span(size)), SPAN_UNIT)
        for offset in range(0, max(size, 1), span):
            piece = _piece(group, offset, span)
            pieces += [piece] if least_span(size) else _bounded(piece)
    _source_bytes.cache_clear()  # It would keep a model in memory alive.
    return pieces


def _piece(files: Sequence[OutputFile], offset: int, span: int) -> Piece:
    return Piece([file for file in files if offset < max(file.size, 1)], offset, span)


def _bounded(piece: Piece) -> list[Piece]:
    """The piece, halved until no part of it reads too much."""
    length = max(map(piece.length_in, piece.files))
    half = _round_up(length // 2, PAGE)
    if length <= PAGE or max(_bytes_read(piece, file) for file in piece.files) <= MOST_READ_BYTES:
        return [piece]
    halves = _piece(piece.files, piece.offset, half), _piece(piece.files, piece.offset + half, piece.span - half)
    return [part for each in halves if each.files for part in _bounded(each)]


def _bytes_read(piece: Piece, file: OutputFile) -> float:
    tensors = ((segment, end - begin) for _, segment, begin, end in piece.fragments(file) if end > begin)
    return sum(_source_bytes(each) * size / each.nbytes for each, size in tensors if isinstance(each, Tensor))


@functools.lru_cache(1024)
def _source_bytes(tensor: Readable) -> float:
    """About how much is read to make all of a tensor."""
    if isinstance(tensor, Stored) or not tensor.parents:
        return tensor.nbytes
    whole = sum(map(_source_bytes, tensor.parents))
    return whole * tensor.size / max(1, tensor.parent.size) if isinstance(tensor, Slice | Taken) else whole


def _placed(fragments: Sequence[Fragment], at: int) -> Iterator[tuple[int, Fragment]]:
    for fragment in fragments:
        yield at, fragment
        at += fragment.end - fragment.begin


def _lay(fragments: Sequence[Fragment], buffer: Array, start: int) -> Iterator[Request]:
    """Copy the fixed fragments into `buffer` from `start` on, and yield the requests that fill in the tensors."""
    for at, (_, segment, begin, end) in _placed(fragments, start):
        if isinstance(segment, bytes | Packed):
            buffer[at : at + end - begin] = np.frombuffer(bytes(segment), U8)[begin:end]
        elif isinstance(segment, Late):
            buffer[at : at + end - begin] = 0
        elif end > begin:
            row_bytes = _row_bytes(segment)
            first, last = begin // row_bytes, ceil_div(end, row_bytes)
            rows = buffer[at - begin % row_bytes :][: (last - first) * row_bytes]
            yield Request(segment, first, 0, rows.view(segment.dtype).reshape(-1, segment.columns))


def _row_bytes(segment: Segment) -> int:
    return segment.columns * segment.dtype.itemsize if isinstance(segment, Tensor) else 0


def _round_up(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit
