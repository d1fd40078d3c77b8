"""The safetensors container: a length, a JSON header, and the tensors' bytes without gaps.

The safetensors library needs every tensor in memory to write a file, and a local path to read one.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import ml_dtypes
import msgspec
import numpy as np

from ..common import limits
from ..common.errors import InputError, damaged
from ..storage.location import Location, refuse_failed_download
from ..tensors.dtypes import BF16, E4M3, E5M2, DType
from ..tensors.stored import ByteSource, Stored
from ..tensors.tensor import Tensor
from .plan import OutputFile, packed
from .text import ascii_json, parse_member, parse_members

DTYPES: dict[str, DType] = {
    "BF16": BF16,
    "F8_E4M3": E4M3,
    "F8_E5M2": E5M2,
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "BOOL": np.dtype(bool),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
ALIGNMENT = 64

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=32)]
    data_offsets: tuple[_Size, _Size]


_parse_entry = msgspec.json.Decoder(_Entry).decode


@dataclass(frozen=True)
class SafetensorsContents:
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def safetensors_file(
    name: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None, lockstep: str | None = None
) -> OutputFile:
    """Plan a file. The data starts on a 64-byte boundary, and wider dtypes go first so that every tensor is aligned."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    entries: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    offset = 0
    for key, tensor in ordered:
        span = (offset, offset := offset + tensor.nbytes)
        entries[key] = _Entry(_CODES[tensor.dtype], tensor.shape, span)
    header = ascii_json(entries)
    header += b" " * (-(8 + len(header)) % ALIGNMENT)
    opening = packed(len(header).to_bytes(8, "little") + header)
    return OutputFile(name, [*opening, *(tensor for _, tensor in ordered)], lockstep)


def read_safetensors(file: Location) -> SafetensorsContents:
    """Check the whole header against the file's size, and return lazy tensors."""
    source = file.open()
    start = source.read(0, 64)
    refuse_failed_download(start, source.name)
    if len(start) > 8 and start[8:9] != b"{":
        raise damaged(source.name, "it does not start as a safetensors file does")
    header_size = int.from_bytes(start[:8], "little")
    limits.within(f"The header size of {source.name}", header_size, limits.HEADER_BYTES)
    if 8 + header_size > source.size:
        raise damaged(source.name, f"it has only {source.size:,} bytes", "cut short")
    header = f"The header of {source.name}"
    entries = parse_members(source.read(8, header_size), header)
    if len(entries) > limits.TENSORS:
        raise limits.exceeded(f"{header} lists over {limits.TENSORS:,} tensors, the limit")
    metadata = parse_member(entries.pop("__metadata__", msgspec.Raw(b"null")), header) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise damaged(source.name, "its metadata is not a map of strings")
    tensors: dict[str, Tensor] = {}
    spans, data_start = [], 8 + header_size
    for name, text in entries.items():
        try:
            entry = _parse_entry(text)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise damaged(source.name, f"the entry of tensor {name} is malformed") from None
        tensors[name] = _tensor(source, data_start, name, entry)
        spans.append((*entry.data_offsets, name))
    _check_without_gaps(source, data_start, spans)
    return SafetensorsContents(tensors, metadata)


def _tensor(source: ByteSource, data_start: int, name: str, entry: _Entry) -> Stored:
    dtype, (begin, end) = DTYPES.get(entry.dtype), entry.data_offsets
    if dtype is None:
        raise InputError(
            f"Tensor {name} in {source.name} has the dtype {entry.dtype}, which weightcast cannot read. "
            "Export from the unquantised model."
        )
    if math.prod(entry.shape) * dtype.itemsize != end - begin:
        cause = f"tensor {name} has {end - begin:,} bytes, which is not {entry.dtype} {list(entry.shape)}"
        raise damaged(source.name, cause)
    return Stored(source, data_start + begin, entry.shape, dtype, name)


def _check_without_gaps(source: ByteSource, data_start: int, spans: list[tuple[int, int, str]]) -> None:
    reached = 0
    for begin, end, name in sorted(spans):
        if begin != reached:
            raise damaged(source.name, f"tensor {name} does not start where the one before it ends")
        reached = end
    if left := source.size - data_start - reached:
        raise damaged(source.name, f"{left:,} bytes follow its last tensor")
