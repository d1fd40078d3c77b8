"""Unpickling DCP's metadata, which has three objects for each box, and so millions of them in a large run.

Each becomes a small value as soon as it is built. Most are not even built: pickle spells them all alike, so patterns
step over whole runs of them. What does not match takes the usual steps, with the same result.
"""

from __future__ import annotations

import bisect
import functools
import io
import itertools
import pickle as op
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ....common import limits
from ...torch.unpickler import Record, Unpickler
from ..boxes import Box, Shape, as_shape


class Item(NamedTuple):
    """Where the bytes of one box lie."""

    file: str
    offset: int
    length: int


def item_key(name: str, corner: Shape | None) -> str:
    """Stands for a `MetadataIndex`. An object that is no tensor has no corner."""
    return f"{name} {corner}"


_CHUNK = "torch.distributed.checkpoint.metadata.ChunkStorageMetadata"
_INDEX = "torch.distributed.checkpoint.metadata.MetadataIndex"
_INFO = "torch.distributed.checkpoint.filesystem._StorageInfo"

_GET = rb"(?:h.|j....)"
_NUMBER = rb"(?:K.|M..|J...[\x00-\x7f]|\x8a\x05....[\x00-\x7f])"
_SIZE = rb"(%s{1,16})[\x85-\x87]\x94\x85\x94R\x94" % _NUMBER
_OPEN, _CLOSE = rb"\)\x81\x94}\x94\(", b"ub"
_SPELLINGS: dict[str, list[str | bytes]] = {
    _CHUNK: [_CHUNK, _OPEN, "offsets", "torch.Size", _SIZE, "sizes", "torch.Size", _SIZE, _CLOSE],
    _INDEX: [
        *(_INDEX, _OPEN, "fqn", rb"\x8c.([\w.]+)\x94", "index", _NUMBER, "offset", "torch.Size", _SIZE, _CLOSE),
        *(_INFO, _OPEN, "relative_path", b"(%s)" % _GET, "offset", b"(%s)" % _NUMBER, "length", b"(%s)" % _NUMBER),
        _CLOSE,
    ],
}
"""A chunk, and an index with its storage info, as protocol 4 writes them. A word stands for its place in the memo."""
_MEMO_ENTRIES = 8
"""Each of the two makes so many."""
_WORDS = {word for spelling in _SPELLINGS.values() for word in spelling if isinstance(word, str)}
_SCAN_BYTES = 1 << 22


class MetadataUnpickler(Unpickler):
    """Chunks become a `Box`, storage infos an `Item`, and indices an `item_key`: "" if the name is not `wanted`."""

    def __init__(self, data: bytes, name: str, wanted: Callable[[str], bool]) -> None:
        super().__init__(io.BytesIO(data), name)
        self._most_bytes, self._most_steps = limits.DCP_METADATA_BYTES, limits.DCP_METADATA_STEPS
        cls = type(self)
        own = {op.MEMOIZE: cls._memoize, op.EMPTY_TUPLE: cls._start_object, op.BUILD: cls._build}
        self._actions = {**self._actions, **own}
        self._data, self._wanted = data, functools.cache(wanted)
        self._referenced, self._memo_size = _referenced(data), 0
        self._references: dict[str, bytes] = {}
        self._patterns: dict[str, re.Pattern[bytes]] = {}
        remembered = functools.lru_cache(1 << 16)  # Layers repeat each other's boxes, and ranks their offsets.
        self._number, self._shape, self._box = remembered(_number), remembered(_shape), remembered(_box)
        self.file_sizes: dict[str, int] = {}
        """Where the last item of each file ends."""

    def call(self, name: str, args: tuple[Any, ...]) -> Any:
        return as_shape(args[0]) if name == "torch.Size" else super().call(name, args)

    def compact(self, value: Any) -> Any:
        """An object that the pickle refers to twice comes back as a `Record` the second time, so callers use this."""
        name = value.name if type(value) is Record else None
        if name == _CHUNK:
            return Box(as_shape(value.state["offsets"]), as_shape(value.state["sizes"]))
        if name == _INDEX:
            corner = value.state.get("offset")
            return self._key(value.state["fqn"], None if corner is None else as_shape(corner))
        if name == _INFO and not value.state.get("transform_descriptors"):
            return self._item(value.state["relative_path"], *as_shape([value.state["offset"], value.state["length"]]))
        return value

    def _key(self, name: str, corner: Shape | None) -> str:
        return item_key(name, corner) if self._wanted(name) else ""

    def _item(self, file: str, offset: int, length: int) -> Item:
        if type(file) is not str:
            raise TypeError
        self.file_sizes[file] = max(self.file_sizes.get(file, 0), offset + length)
        return Item(file, offset, length)

    def _build(self) -> None:
        super()._build()
        self._stack[-1] = self.compact(self._stack[-1])

    def _unreferenced(self) -> int:
        """How many of the next entries of the memo the pickle never refers to."""
        return self._referenced[bisect.bisect_left(self._referenced, self._memo_size)] - self._memo_size

    def _memoize(self) -> None:
        if not self._unreferenced():
            index, value = self._memo_size, self._stack[-1]
            self._memo[index] = value
            word = value.name if type(value) is Record else value
            if type(word) is str and word in _WORDS and word not in self._references:
                self._learn(word, op.BINGET + bytes([index]) if index < 256 else op.LONG_BINGET + _four_bytes(index))
        self._memo_size += 1

    def _learn(self, word: str, reference: bytes) -> None:
        self._references[word] = reference
        for name, spelling in _SPELLINGS.items():
            if all(part in self._references for part in spelling if isinstance(part, str)):
                parts = (re.escape(self._references[part]) if isinstance(part, str) else part for part in spelling)
                self._patterns[name] = re.compile(b"".join(parts), re.DOTALL)

    def _start_object(self) -> None:
        """An empty tuple follows the class of each object, as its arguments. A run of objects may start there."""
        top = self._stack[-1] if self._stack else None
        run = self._run_of(top.name) if type(top) is Record and top.name in self._patterns else []
        if not run:
            self._stack.append(())
        elif self._stack.pop().name == _CHUNK:
            self._stack += itertools.starmap(self._box, run)
        else:
            number, shape = self._number, self._shape
            for name, corner, file, offset, length in run:
                item = self._item(self._memo[number(file)], number(offset), number(length))
                self._stack += self._key(name.decode(), shape(corner)), item

    def _run_of(self, name: str) -> list[tuple[bytes, ...]]:
        """Step over all that matches from the reference to the class on, and return the groups of each match."""
        run: list[tuple[bytes, ...]] = []
        position = self._stream.tell() - len(self._references[name] + op.EMPTY_TUPLE)
        match_at, room = self._patterns[name].match, self._unreferenced() // _MEMO_ENTRIES
        while len(run) < room and (match := match_at(self._data, position)):
            run.append(match.groups())
            position = match.end()
        if run:
            self._memo_size += _MEMO_ENTRIES * len(run)
            self._stream.seek(position)
        return run


def _referenced(data: bytes) -> list[int]:
    """In order, every index of the memo that a step may ask for. Bytes that only look like such a step do no harm."""
    found, count = [np.arange(256), np.array([1 << 32])], max(0, len(data) - 4)
    codes = np.frombuffer(data, np.uint8, count)
    arguments = np.ndarray(count, "<u4", data, offset=min(1, count), strides=(1,))
    for start in range(0, count, _SCAN_BYTES):
        block = slice(start, start + _SCAN_BYTES)
        found.append(np.unique(arguments[block][np.flatnonzero(codes[block] == ord(op.LONG_BINGET))]))
    return list(np.unique(np.concatenate(found)).tolist())


def _four_bytes(number: int) -> bytes:
    return number.to_bytes(4, "little")


def _number(step: bytes) -> int:
    """The argument of a step that has only a number. That of LONG1 follows its length."""
    return int.from_bytes(step[2:] if step.startswith(op.LONG1) else step[1:], "little")


def _shape(steps: bytes) -> Shape:
    return tuple(map(_number, re.findall(_NUMBER, steps, re.DOTALL)))


def _box(corner: bytes, shape: bytes) -> Box:
    return Box(_shape(corner), _shape(shape))
