"""The plan: every output file as a sequence of segments, so that each byte has its place before any is written."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from zlib_ng import zlib_ng

from ..tensors.tensor import Tensor

if TYPE_CHECKING:
    from ..quantization.budget import Unit


@dataclass(frozen=True)
class Late:
    """Bytes that depend on the data, as a zip's checksums do."""

    nbytes: int
    fill: Callable[[Sequence[int]], bytes]
    """Given the CRC-32 of each segment of the file, by position. Those of late segments mean nothing."""


@dataclass(frozen=True)
class Packed:
    """Fixed bytes that the plan holds compressed. The headers of a large mixture are 100 MB of repeating text."""

    nbytes: int
    compressed: bytes

    def __bytes__(self) -> bytes:
        return zlib_ng.decompress(self.compressed)


Segment = bytes | Packed | Tensor | Late
_WORTH_PACKING, _MOST_PACKED = 1 << 14, 1 << 20


def packed(data: bytes) -> list[Segment]:
    if len(data) < _WORTH_PACKING:
        return [data]
    parts = (data[at : at + _MOST_PACKED] for at in range(0, len(data), _MOST_PACKED))
    return [Packed(len(part), zlib_ng.compress(part, 1)) for part in parts]


def size_of(segment: Segment) -> int:
    return len(segment) if isinstance(segment, bytes) else segment.nbytes


@dataclass(frozen=True, eq=False)
class OutputFile:
    name: str
    segments: Sequence[Segment]
    lockstep: str | None = None
    """Files with the same label are written side by side. Where they are laid out alike, as the ranks of one
    pipeline stage are, each block of the source is then read once for all of them."""

    @cached_property
    def offsets(self) -> Sequence[int]:
        """Where each segment starts, and lastly the file's size."""
        return array("q", itertools.accumulate(map(size_of, self.segments), initial=0))

    @property
    def size(self) -> int:
        return self.offsets[-1]


def small_files(contents: Mapping[str, bytes]) -> list[OutputFile]:
    return [OutputFile(name, [data]) for name, data in contents.items()]


def shards_of(tensors: Iterable[tuple[str, Tensor]], limit: int) -> list[dict[str, Tensor]]:
    """The tensors in order, in runs of at most `limit` bytes. A tensor above the limit gets a shard of its own."""
    shards: list[dict[str, Tensor]] = []
    room = 0
    for name, tensor in tensors:
        if (size := tensor.nbytes) > room or not shards:
            shards.append({})
            room = limit
        shards[-1][name] = tensor
        room -= size
    return shards


@dataclass(frozen=True)
class Plan:
    files: Sequence[OutputFile]
    """The first is the entry file, which a consumer opens first: it is the last to appear."""
    usage: Callable[[str], Sequence[str]]
    """The shell commands that use the output, given its path."""
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()
    """What the user should know, though nothing is amiss."""
    claims: Sequence[str] = ()
    """Glob patterns of neighbouring files that a consumer would mix into a single-file output."""
    spoils: Sequence[str] = ()
    """Glob patterns of a neighbouring checkpoint's files, into which a consumer would mix this output."""
    chosen: Mapping[str, object] = field(default_factory=dict)
    """The options that the exporter resolved, such as the dtype."""
    sampling: Sequence[str] = ()
    """The sampling defaults that it has a place for, if it writes no generation_config.json."""
    tokenizer_settings: Sequence[str] = ()
    """Likewise, those of `Tokenizer.only_in_files` that it holds."""
    settled: Sequence[str] = ()
    """The codes of those warnings about the model that do not hold for this output."""
    units: Sequence[Unit] = ()
    """For `--quant auto`: the matrices whose scheme is to be chosen."""
    read_early: Sequence[Tensor] = ()
    """The few numbers of the model that planning has read, and put among a header's fixed bytes."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)
