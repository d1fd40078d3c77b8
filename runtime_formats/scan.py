"""Measuring JSON and pickles before they are parsed, which near a limit takes seconds and gigabytes.

No library does this without building the values. Both walks are in C where it was built, and only slower without.
"""

from __future__ import annotations

import functools
import re
from typing import IO, NamedTuple

from ..common import limits
from ..tensors.kernels import load_extension

_native = load_extension("._scan", __package__)
_NOT_STRUCTURE = re.compile(rb'(?:"[^"\\]*(?:\\.[^"\\]*)*"?|[^"\[\]{},]+)', re.DOTALL)
_LINES, _PREFIXED = 0x10, 0x20
_DROP, _PUSH, _FILL, _MARK, _STOP, _TO_MARK = 0x00, 0x10, 0x20, 0x30, 0x40, 0x0F
_CHUNK_BYTES = 256 << 10


def json_levels(text: bytes) -> list[int]:
    """How many values UTF-8 JSON has inside no list or object, inside one, and so on. An empty one counts as a value.

    Counting ends once there are more levels or values than the limits allow.
    """
    if _native:
        return list(_native.json_levels(text, limits.JSON_DEPTH, limits.JSON_VALUES))
    counts, level, values = [0], 0, 0
    for mark in _NOT_STRUCTURE.sub(b"", text):
        if len(counts) > limits.JSON_DEPTH + 1 or values > limits.JSON_VALUES:
            break
        level = level + 1 if mark in b"[{" else max(0, level - 1) if mark in b"]}" else level
        if level == len(counts):
            counts.append(0)
        if mark in b"[{,":
            counts[level] += 1
            values += 1
    return counts


class Extent(NamedTuple):
    steps: int = 0
    size: int = 0
    depth: int = 0
    """As written: a reference to an earlier object counts as a plain value."""


def pickle_extent(stream: IO[bytes], start: int) -> Extent:
    """The pickle at `start`, up to its end, damage or a limit. Without C all is 0, and the parser finds the limits."""
    if not _native:
        return Extent()

    def read_at(offset: int) -> bytes:
        stream.seek(start + offset)
        return stream.read(_CHUNK_BYTES)

    position = stream.tell()
    found = _native.pickle_extent(read_at, _opcodes(), limits.PICKLE_STEPS, limits.PICKLE_BYTES, limits.PICKLE_DEPTH)
    stream.seek(position)
    return Extent(*found)


@functools.cache
def _opcodes() -> bytes:
    """Two bytes for each opcode.

    What follows it: a number of bytes, of lines, or of bytes that give the length of more. And how many items it
    takes from the stack, to drop them, to push what holds them, or to fill the item below with them.
    """
    import pickletools as tools

    varying = {tools.UP_TO_NEWLINE: _LINES | 1, tools.TAKEN_FROM_ARGUMENT1: _PREFIXED | 1}
    varying |= dict.fromkeys((tools.TAKEN_FROM_ARGUMENT4, tools.TAKEN_FROM_ARGUMENT4U), _PREFIXED | 4)
    varying[tools.TAKEN_FROM_ARGUMENT8U] = _PREFIXED | 8
    special = {"MARK": _MARK, "STOP": _STOP, "MEMOIZE": _DROP, "READONLY_BUFFER": _DROP, "DUP": _PUSH}
    special |= {"APPEND": _FILL | 1, "BUILD": _FILL | 1, "SETITEM": _FILL | 2}
    special |= dict.fromkeys(("APPENDS", "ADDITEMS", "SETITEMS"), _FILL | _TO_MARK)
    table = bytearray([0, _STOP] * 256)
    for op in tools.opcodes:
        argument = varying.get(op.arg.n, op.arg.n) if op.arg else 0
        taken = _TO_MARK if tools.markobject in op.stack_before else len(op.stack_before)
        table[2 * ord(op.code)] = _LINES | 2 if op.name in ("GLOBAL", "INST") else argument
        table[2 * ord(op.code) + 1] = special.get(op.name, (_PUSH if op.stack_after else _DROP) | taken)
    return bytes(table)
