"""Measuring JSON and pickles before they are parsed, which near a limit takes seconds and gigabytes.

No library does this without building the values. Both walks are in C where it was built, and only slower without.
"""

from __future__ import annotations

import functools
import re
from typing import IO

from ..canonical import limits
from ..canonical.kernels import load_extension

_native = load_extension("._scan", __package__)
_NOT_STRUCTURE = re.compile(rb'(?:"[^"\\]*(?:\\.[^"\\]*)*"?|[^"\[\]{},]+)', re.DOTALL)
_STOP, _LINES, _PREFIXED = 0x10, 0x20, 0x40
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


def pickle_steps(stream: IO[bytes]) -> int:
    """The steps from here to the pickle's end, or to damage or a limit. None are counted without C: the parser does."""
    start, total = stream.tell(), 0
    position = start
    while _native and total <= limits.PICKLE_STEPS and position - start <= limits.PICKLE_BYTES:
        stream.seek(position)
        steps, passed = _native.pickle_steps(stream.read(_CHUNK_BYTES), _arguments())
        total, position = total + steps, position + passed
        if not passed:
            break
    stream.seek(start)
    return total


@functools.cache
def _arguments() -> bytes:
    """For each opcode, what follows it: a number of bytes, of lines, or of bytes that give the length of more."""
    import pickletools as tools

    varying = {tools.UP_TO_NEWLINE: _LINES | 1, tools.TAKEN_FROM_ARGUMENT1: _PREFIXED | 1}
    varying |= dict.fromkeys((tools.TAKEN_FROM_ARGUMENT4, tools.TAKEN_FROM_ARGUMENT4U), _PREFIXED | 4)
    varying[tools.TAKEN_FROM_ARGUMENT8U] = _PREFIXED | 8
    kinds = {op.name: varying.get(op.arg.n, op.arg.n) if op.arg else 0 for op in tools.opcodes}
    kinds |= {"GLOBAL": _LINES | 2, "INST": _LINES | 2, "STOP": _STOP}
    by_code = {ord(op.code): kinds[op.name] for op in tools.opcodes}
    return bytes(by_code.get(code, _STOP) for code in range(256))
