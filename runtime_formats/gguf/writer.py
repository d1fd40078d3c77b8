"""Planning the files of a model."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ...quantization.packing.ggml import Blocks
from ...tensors.dtypes import U8, Array
from ...tensors.reading import Request
from ...tensors.tensor import Tensor
from ..plan import OutputFile, Segment, shards_of
from .layout import ALIGNMENT, ARRAY, MAGIC, NUMBERS, PLAIN_TENSORS, STRING, VERSION, part_name, stem_of

Value: TypeAlias = bool | int | float | str | list[str] | np.generic | Array
"""llama.cpp insists on each key's type. Python's whole numbers are stored as u32, and its floats as f32."""

_NUMBER_TYPES = {dtype: number for number, dtype in NUMBERS.items()}
_TENSOR_TYPES = {dtype: number for number, dtype in PLAIN_TENSORS.items()}
_USUAL = {bool: np.bool_, int: np.uint32, float: np.float32}
_LENGTH = struct.Struct("<Q").pack


class RawBlocks(Tensor):
    """Rows of blocks that already exist, of the type `name`, which hold the values of `weight`."""

    def __init__(self, blocks: Tensor, name: str, weight: Tensor) -> None:
        from gguf import GGMLQuantizationType

        super().__init__((blocks.rows, blocks.columns), U8, [blocks, weight])
        self.stored, self.name, self.weight = blocks, name, weight
        self.number = GGMLQuantizationType[name].value

    def route(self, row: int, column: int, out: Array) -> Iterable[Request]:
        return [Request(self.stored, row, column, out)]


def gguf_files(
    name: str, keys: Mapping[str, Value], tensors: Mapping[str, Tensor], most_bytes: int | None = None
) -> list[OutputFile]:
    """One file; or, if the tensors exceed `most_bytes`, parts whose names extend `name`."""
    shards = shards_of(tensors.items(), most_bytes) if most_bytes else [tensors]
    if len(shards) == 1:
        return [_file(name, keys, tensors)]
    stem = stem_of(name)
    totals: dict[str, Value] = {"split.count": np.uint16(len(shards)), "split.tensors.count": np.int32(len(tensors))}
    return [
        _file(
            part_name(stem, index + 1, len(shards)),
            {**(keys if index == 0 else {}), "split.no": np.uint16(index), **totals},
            shard,
        )
        for index, shard in enumerate(shards)
    ]


def _file(name: str, keys: Mapping[str, Value], tensors: Mapping[str, Tensor]) -> OutputFile:
    header = [MAGIC, struct.pack("<IQQ", VERSION, len(tensors), len(keys))]
    header += [_texts([key]) + _value(value) for key, value in keys.items()]
    data: list[Segment] = []
    offset = 0
    for key, tensor in tensors.items():
        header.append(_texts([key]) + _record(tensor, offset))
        padding = -tensor.nbytes % ALIGNMENT
        data += [tensor, bytes(padding)] if padding else [tensor]
        offset += tensor.nbytes + padding
    header.append(bytes(-sum(map(len, header)) % ALIGNMENT))
    return OutputFile(name, [b"".join(header), *data])


def _record(tensor: Tensor, offset: int) -> bytes:
    if isinstance(tensor, Blocks):
        shape, kind = tensor.quantized.shape, tensor.kind.number
    elif isinstance(tensor, RawBlocks):
        shape, kind = tensor.weight.shape, tensor.number
    else:
        shape, kind = tensor.shape, _TENSOR_TYPES[tensor.dtype]
    return struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), kind, offset)


def _value(value: Value) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _texts([value])
    if isinstance(value, list):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + _texts(value)
    numbers = np.asarray(value, _USUAL.get(type(value)))
    kind = _NUMBER_TYPES[numbers.dtype]
    prefix = struct.pack("<IIQ", ARRAY, kind, len(numbers)) if numbers.ndim else struct.pack("<I", kind)
    return prefix + numbers.tobytes()


def _texts(texts: Sequence[str]) -> bytes:
    joined = bytearray()  # A list of a vocabulary's small parts would take ten times the memory.
    for data in map(str.encode, texts):
        joined += _LENGTH(len(data)) + data
    return bytes(joined)
