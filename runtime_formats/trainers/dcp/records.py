"""Unpickling DCP's metadata, which has three objects for each box, and so millions of them in a large run.

Each becomes a small value as soon as it is built. Most are not even built: pickle spells them all alike, so one match
of a pattern stands for some twenty steps. What does not match takes the usual steps, with the same result.
"""

from __future__ import annotations

import bisect
import functools
import io
import pickle as op
import re
from collections.abc import Callable
from typing import Any, NamedTuple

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
_SPELLINGS: dict[str, list[str | bytes]] = {
    _CHUNK: ["offsets", "torch.Size", _SIZE, "sizes", "torch.Size", _SIZE],
    _INDEX: ["fqn", rb"\x8c(.)([\w.]+)\x94", "index", _NUMBER, "offset", "torch.Size", _SIZE],
    _INFO: ["relative_path", b"(%s)" % _GET, "offset", b"(%s)" % _NUMBER, "length", b"(%s)" % _NUMBER],
}
"""The fields of each class as protocol 4 writes them. A word stands for the reference to it in the memo."""
_MEMO_ENTRIES = {_CHUNK: 8, _INDEX: 6, _INFO: 2}
_WORDS = {word for spelling in _SPELLINGS.values() for word in spelling if isinstance(word, str)}


class MetadataUnpickler(Unpickler):
    """Chunks become a `Box`, storage infos an `Item`, and indices an `item_key`: "" if the name is not `wanted`."""

    def __init__(self, data: bytes, name: str, wanted: Callable[[str], bool]) -> None:
        super().__init__(io.BytesIO(data), name)
        self._most_bytes, self._most_steps = limits.DCP_METADATA_BYTES, limits.DCP_METADATA_STEPS
        own = {op.MEMOIZE: "_memoize", op.EMPTY_TUPLE: "_start_object", op.BUILD: "_build"}
        self._actions = self._actions | {code: getattr(type(self), method) for code, method in own.items()}
        self._data, self._wanted = data, functools.cache(wanted)
        self._referenced, self._memo_size = _referenced(data), 0
        self._references: dict[str, bytes] = {}
        self._patterns: dict[str, re.Pattern[bytes]] = {}
        self._shape = functools.lru_cache(1 << 16)(_shape)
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

    def _is_referenced(self, count: int) -> bool:
        """Whether the pickle may refer to one of the next `count` entries of the memo."""
        return self._referenced[bisect.bisect_left(self._referenced, self._memo_size)] < self._memo_size + count

    def _memoize(self) -> None:
        if self._is_referenced(1):
            index, value = self._memo_size, self._stack[-1]
            self._memo[index] = value
            word = value.name if type(value) is Record else value
            if type(word) is str and word in _WORDS and word not in self._references:
                self._learn(word, op.BINGET + bytes([index]) if index < 256 else op.LONG_BINGET + _four_bytes(index))
        self._memo_size += 1

    def _learn(self, word: str, reference: bytes) -> None:
        self._references[word] = re.escape(reference)
        for name, spelling in _SPELLINGS.items():
            parts = [self._references.get(part, b"") if isinstance(part, str) else part for part in spelling]
            if all(parts):
                self._patterns[name] = re.compile(rb"\x81\x94}\x94\(%sub" % b"".join(parts), re.DOTALL)

    def _start_object(self) -> None:
        """An empty tuple follows the class of each object, as its arguments."""
        top = self._stack[-1] if self._stack else None
        name = top.name if type(top) is Record else ""
        match = self._patterns[name].match(self._data, self._stream.tell()) if name in self._patterns else None
        if not match or self._is_referenced(_MEMO_ENTRIES[name]) or (name == _INDEX and match[1][0] != len(match[2])):
            self._stack.append(())
            return
        if name == _CHUNK:
            self._stack[-1] = Box(self._shape(match[1]), self._shape(match[2]))
        elif name == _INDEX:
            self._stack[-1] = self._key(match[2].decode(), self._shape(match[3]))
        else:
            self._stack[-1] = self._item(self._memo[_number(match[1])], _number(match[2]), _number(match[3]))
        self._memo_size += _MEMO_ENTRIES[name]
        self._stream.seek(match.end())


def _referenced(data: bytes) -> list[float]:
    """In order, every index of the memo that a step may ask for. Bytes that only look like such a step do no harm."""
    spelt = {match[1] for match in re.finditer(rb"j(?=(....))", data, re.DOTALL)}
    return [*sorted({*range(256), *(int.from_bytes(each, "little") for each in spelt)}), float("inf")]


def _four_bytes(number: int) -> bytes:
    return number.to_bytes(4, "little")


def _number(step: bytes) -> int:
    """The argument of a step that has only a number. That of LONG1 follows its length."""
    return int.from_bytes(step[2:] if step.startswith(op.LONG1) else step[1:], "little")


def _shape(steps: bytes) -> Shape:
    return tuple(map(_number, re.findall(_NUMBER, steps, re.DOTALL)))
