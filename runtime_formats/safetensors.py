"""The safetensors container: a length, a JSON header, and the tensors' bytes without gaps.

The safetensors library needs every tensor in memory to write a file, and a local path to read one.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ..common import limits
from ..common.errors import InputError, damaged
from ..storage.location import Location, refuse_failed_download
from ..tensors.dtypes import BF16, E4M3, E5M2, DType
from ..tensors.stored import ByteSource, Stored
from ..tensors.tensor import Tensor
from .plan import OutputFile
from .text import parse_json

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


@dataclass(frozen=True)
class Contents:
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
        span = [offset, offset := offset + tensor.nbytes]
        entries[key] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-(8 + len(header)) % ALIGNMENT)
    return OutputFile(name, [len(header).to_bytes(8, "little") + header, *(tensor for _, tensor in ordered)], lockstep)


def read_safetensors(file: Location) -> Contents:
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
    entries = parse_json(source.read(8, header_size), f"The header of {source.name}", tensor_level=1)
    metadata = entries.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise damaged(source.name, "its metadata is not a map of strings")
    tensors = {name: _tensor(source, 8 + header_size, name, entry) for name, entry in entries.items()}
    end = 8 + header_size
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.offset != end:
            raise damaged(source.name, f"tensor {tensor.name} does not start where the one before it ends")
        end += tensor.nbytes
    if end != source.size:
        raise damaged(source.name, f"{source.size - end:,} bytes follow its last tensor")
    return Contents(dict(tensors), metadata)


def _tensor(source: ByteSource, data_start: int, name: str, entry: Any) -> Stored:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [begin, end]} if len(shape) <= 32 and all(
            type(value) is int and 0 <= value < 2**63 for value in (*shape, begin, end)
        ):
            if code not in DTYPES:
                raise InputError(
                    f"Tensor {name} in {source.name} has the dtype {code}, which weightcast cannot read. "
                    "Export from the unquantised model."
                )
            if math.prod(shape) * DTYPES[code].itemsize != end - begin:
                raise damaged(source.name, f"tensor {name} has {end - begin:,} bytes, which is not {code} {shape}")
            return Stored(source, data_start + begin, shape, DTYPES[code], name)
    raise damaged(source.name, f"the entry of tensor {name} is malformed")
