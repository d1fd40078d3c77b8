"""The keys and lazy tensors of a file, or of all parts of a split model."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ...common import limits
from ...common.errors import InputError, UnsupportedError, damaged, listing
from ...common.fields import Fields, count, integer
from ...quantization.packing.ggml import block_size, from_blocks
from ...storage.location import Location
from ...tensors.dtypes import U8
from ...tensors.stored import ByteSource, Stored
from ...tensors.tensor import Tensor
from .header import Record, read_header
from .layout import PART_NAME, PLAIN_TENSORS, part_name


@dataclass(frozen=True)
class GgufContents:
    keys: dict[str, Any]
    tensors: dict[str, Tensor]


def read_gguf(file: Location) -> GgufContents:
    """Any part of a split model stands for all of it."""
    contents = _read_part(file)
    parts = Fields(contents.keys, str(file)).get("split.count", integer, 1)
    if parts < 2:
        return contents
    named = PART_NAME.fullmatch(file.name)
    if not named or int(named["count"]) != parts:
        raise InputError(
            f"{file} is one of {parts} parts, which are found by their names. "
            f"Name them {part_name('NAME', 1, parts)} and so on."
        )
    names, present = [part_name(named["stem"], n + 1, parts) for n in range(parts)], set(file.parent.names())
    if missing := [name for name in names if name not in present]:
        raise InputError(f"{file} is one of {parts} parts, and {file.parent} lacks {listing(missing)}. Fetch them too.")
    return _joined({name: contents if name == file.name else _read_part(file.parent / name) for name in names})


def _joined(parts: dict[str, GgufContents]) -> GgufContents:
    tensors: dict[str, Tensor] = {}
    for index, (name, part) in enumerate(parts.items()):
        keys = Fields(part.keys, name)
        is_in_place = (keys.get("split.no", integer), keys.get("split.count", count)) == (index, len(parts))
        if not is_in_place or tensors.keys() & part.tensors.keys():
            raise InputError(f"{name} is not part {index + 1} of the same model as the others. Fetch them all again.")
        tensors |= part.tensors
        limits.within(f"The tensor count up to {name}", len(tensors), limits.TENSORS)
    name, first = next(iter(parts.items()))
    if (stated := Fields(first.keys, name).get("split.tensors.count", integer)) != len(tensors):
        raise InputError(f"{name} counts {stated} tensors, but its parts hold {len(tensors)}. Fetch them all again.")
    return GgufContents(first.keys, tensors)


def _read_part(file: Location) -> GgufContents:
    source = file.open()
    header = read_header(source)
    tensors: dict[str, Tensor] = {}
    end = 0
    for record in header.records:
        if record.name in tensors:
            raise damaged(source.name, f"it has the tensor {record.name!r:.80} twice")
        if record.offset != end:
            raise damaged(source.name, f"tensor {record.name!r:.80} does not start where the one before it ends")
        tensors[record.name], size = _tensor(source, header.data_start + end, record)
        end += size + -size % header.alignment
    return GgufContents(header.keys, tensors)


def _tensor(source: ByteSource, start: int, record: Record) -> tuple[Tensor, int]:
    """With the size of its data."""
    name, shape = record.name, record.shape
    if not math.prod(shape):
        raise damaged(source.name, f"tensor {name!r:.80} is empty")
    if record.type in PLAIN_TENSORS:
        plain = Stored(source, start, shape, PLAIN_TENSORS[record.type], name)
        return plain, plain.nbytes
    size = block_size(record.type)
    if size is None:
        raise UnsupportedError(
            f"Tensor {name} in {source.name} has the type number {record.type}, which the installed gguf package "
            "cannot decode. Upgrade that package, or take another quantisation of the model."
        )
    kind, values, nbytes = size
    if shape[-1] % values:
        raise damaged(source.name, f"the rows of tensor {name!r:.80} are not whole blocks of {kind}")
    rows = shape[:-1] or (1,)
    blocks = Stored(source, start, (*rows, shape[-1] // values * nbytes), U8, name)
    decoded = from_blocks(blocks, record.type)
    return decoded if decoded.shape == shape else decoded.reshape(*shape), blocks.nbytes
