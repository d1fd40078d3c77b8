"""llama.cpp's importance matrix: for each matrix of a model, the mean square of each of its inputs over some text."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ...common import limits
from ...common.errors import InputError, damaged
from ...storage.location import Location, refuse_failed_download
from ...tensors.compose import from_array
from ...tensors.dtypes import F32, Array
from ...tensors.stored import ByteSource
from ..plan import OutputFile
from .layout import MAGIC
from .reader import read_gguf
from .writer import Value, gguf_files

_SUMS, _COUNTS = ".in_sum2", ".counts"
_LONGEST_NAME = 256
_MADE_BY = "Give a file that llama-imatrix or --save-imatrix wrote."


class Entry(NamedTuple):
    sums: Array
    """Of the squares of each input, with a row for each expert. The older form has all experts in one row."""
    counts: Array
    """For each row, what to divide it by: the tokens that it is summed over."""


def read_imatrix(file: Location) -> dict[str, Entry]:
    """By the names of the matrices in a GGUF file. It reads both that format and the older one, of `.dat` files."""
    source = file.open()
    start = source.read(0, 64)
    refuse_failed_download(bytes(start), source.name)
    entries = dict(_entries(file) if start[:4] == MAGIC else _older_entries(source))
    for name, entry in entries.items():
        if not all(np.isfinite(values).all() and (values >= 0).all() for values in entry):
            raise damaged(source.name, f"the sums of {name!r:.80} are negative or not finite")
    return entries


def _entries(file: Location) -> Iterator[tuple[str, Entry]]:
    tensors = read_gguf(file).tensors
    names = [name.removesuffix(_SUMS) for name in tensors if name.endswith(_SUMS)]
    if not names:
        raise InputError(f"{file} is a GGUF file, but not an importance matrix. {_MADE_BY}")
    for name in names:
        sums = tensors[name + _SUMS]
        counts = tensors.get(name + _COUNTS)
        if counts is None or sums.size % counts.size:
            raise damaged(str(file), f"the sums of {name!r:.80} have no counts that fit them")
        yield name, Entry(sums.numpy(F32).reshape(counts.size, -1), counts.numpy(F32).ravel())


def _older_entries(source: ByteSource) -> Iterator[tuple[str, Entry]]:
    """The number of entries; then for each its name's length, its name, a count, the number of sums, and the sums."""
    position = 0

    def take(size: int) -> bytes:
        nonlocal position
        if position + size > source.size:
            raise InputError(f"{source.name} is not an importance matrix, or it is cut short. {_MADE_BY}")
        position += size
        return bytes(source.read(position - size, size))

    def number(most: int, least: int = 1) -> int:
        found: int = struct.unpack("<i", take(4))[0]
        if not least <= found <= most:
            raise InputError(f"{source.name} is not an importance matrix. {_MADE_BY}")
        return found

    for _ in range(number(limits.TENSORS)):
        name = take(number(_LONGEST_NAME)).decode(errors="replace")
        count = number(2**31, least=0)
        sums = np.frombuffer(take(number(2**31) * F32.itemsize), F32)
        yield name, Entry(sums[None], np.array([max(count, 1)], F32))


def imatrix_file(name: str, entries: Mapping[str, Entry], dataset: str, chunks: int, chunk_size: int) -> OutputFile:
    """`llama-quantize` refuses a file that does not say which text it was measured on, and in how many chunks."""
    keys: dict[str, Value] = {
        "general.type": "imatrix",
        "imatrix.datasets": [dataset],
        "imatrix.chunk_count": chunks,
        "imatrix.chunk_size": chunk_size,
    }
    tensors = {}
    for matrix, entry in entries.items():
        tensors[matrix + _SUMS] = from_array(entry.sums.astype(F32))
        tensors[matrix + _COUNTS] = from_array(entry.counts.astype(F32)[:, None])
    [file] = gguf_files(name, keys, tensors)
    return file
