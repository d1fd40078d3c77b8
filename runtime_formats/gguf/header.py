"""Parsing a header. Nothing gives its length, so it is fetched as far as the parser gets."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...common import limits
from ...common.arithmetic import ceil_div
from ...common.errors import UnsupportedError, damaged
from ...storage.location import refuse_failed_download
from ...tensors.dtypes import F32
from ...tensors.stored import ByteSource
from .layout import ALIGNMENT, ARRAY, MAGIC, NUMBERS, STRING

MOST_KEYS = 65_536
MOST_STRINGS = 2 * limits.VOCABULARY
"""In all arrays together: the tokens and the merges."""
MOST_AXES = 4
_FIRST_READ = 1 << 20
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Strings:
    """An array of strings as the file has it, since most uses of a model never look at its vocabulary."""

    data: bytes
    count: int

    def __len__(self) -> int:
        return self.count

    def __str__(self) -> str:
        return f"{self.count} strings"

    def __iter__(self) -> Iterator[str]:
        return map(bytes.decode, self._items())

    def _items(self) -> Iterator[bytes]:
        data, end = self.data, 0
        while end < len(data):
            start = end + 8
            end = start + _LENGTH.unpack_from(data, end)[0]
            yield data[start:end]

    def first(self, count: int) -> Strings:
        lengths = [len(item) for item in itertools.islice(self._items(), count)]
        return Strings(self.data[: sum(lengths) + _LENGTH.size * len(lengths)], len(lengths))

    def places_of(self, texts: Collection[str]) -> list[int]:
        wanted = {text.encode() for text in texts}
        return [place for place, item in enumerate(self._items()) if item in wanted] if wanted else []


class Record(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """In numpy's order, which is the reverse of the file's."""
    type: int
    offset: int
    """From the start of the data."""


class Header(NamedTuple):
    keys: dict[str, Any]
    """Python's numbers and text, numpy arrays, and `Strings`."""
    records: list[Record]
    alignment: int
    data_start: int


def read_header(source: ByteSource) -> Header:
    cursor = _Cursor(source)
    _check_start(cursor)
    record_count, key_count = cursor.integer(8), cursor.integer(8)
    limits.within(f"The tensor count of {source.name}", record_count, limits.TENSORS)
    limits.within(f"The key count of {source.name}", key_count, MOST_KEYS)
    keys: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := cursor.text()) in keys:
            raise damaged(source.name, f"it has the key {key!r:.80} twice")
        keys[key] = cursor.value(key)
    records = [cursor.record() for _ in range(record_count)]
    alignment = keys.get("general.alignment", ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise damaged(source.name, "its alignment is not a power of two")
    return Header(keys, records, alignment, ceil_div(cursor.at, alignment) * alignment)


def _check_start(cursor: _Cursor) -> None:
    name = cursor.source.name
    refuse_failed_download(bytes(cursor.data[:64]), name)
    if cursor.take(4) != MAGIC:
        raise damaged(name, "it does not start as a GGUF file does")
    version = cursor.integer(4)
    if version and not version & 0xFFFF:
        raise UnsupportedError(f"{name} is a big-endian GGUF file. Fetch the usual, little-endian one.")
    if version not in (2, 3):
        raise UnsupportedError(f"{name} has version {version} of GGUF, and weightcast reads versions 2 and 3.")


class _Cursor:
    def __init__(self, source: ByteSource) -> None:
        self.source, self.at = source, 0
        self.data = bytearray(source.read(0, _FIRST_READ))
        self._strings = 0

    def _reach(self, end: int) -> None:
        if end <= len(self.data):
            return
        if end > self.source.size:
            raise damaged(self.source.name, f"its header runs past its {self.source.size:,} bytes", "cut short")
        limits.within(f"The header size of {self.source.name}", end, limits.HEADER_BYTES)
        wanted = min(max(end, 2 * len(self.data)), limits.HEADER_BYTES)
        self.data += self.source.read(len(self.data), wanted - len(self.data))

    def take(self, size: int) -> bytes:
        self._reach(self.at + size)
        self.at += size
        return bytes(self.data[self.at - size : self.at])

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def text(self) -> str:
        try:
            return self.take(self.integer(8)).decode()
        except UnicodeDecodeError:
            raise damaged(self.source.name, f"the text before byte {self.at:,} is not UTF-8") from None

    def value(self, key: str) -> Any:
        kind = self.integer(4)
        if kind == STRING:
            return self.text()
        if kind == ARRAY:
            kind, count = self.integer(4), self.integer(8)
            return self._skip_strings(count) if kind == STRING else self._numbers(key, kind, count)
        [number] = self._numbers(key, kind, 1)
        # The shortest decimal that gives the same fp32 is what the config had: 1e-06, not 9.99999997e-07.
        return float(str(number)) if number.dtype == F32 else number.item()

    def _numbers(self, key: str, kind: int, count: int) -> Any:
        if kind not in NUMBERS:
            raise damaged(self.source.name, f"the key {key!r:.80} has the unknown type {kind}")
        return np.frombuffer(self.take(count * NUMBERS[kind].itemsize), NUMBERS[kind])

    def _skip_strings(self, count: int) -> Strings:
        self._strings += count
        limits.within(f"The number of strings in {self.source.name}", self._strings, MOST_STRINGS)
        data, end, length_at = self.data, self.at, _LENGTH.unpack_from
        for _ in range(count):
            if end + 8 > len(data):
                self._reach(end + 8)
            end += 8 + length_at(data, end)[0]
        return Strings(self.take(end - self.at), count)

    def record(self) -> Record:
        name, axes = self.text(), self.integer(4)
        if not 0 < axes <= MOST_AXES:
            raise damaged(self.source.name, f"tensor {name!r:.80} has {axes} axes")
        shape = tuple(self.integer(8) for _ in range(axes))[::-1]
        return Record(name, shape, self.integer(4), self.integer(8))
