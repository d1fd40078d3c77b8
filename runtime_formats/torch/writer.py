"""Planning a file that `torch.load` reads: a zip with one pickle and one member for each tensor.

`torch.save` needs torch and every tensor in memory, and `zipfile` must write members one after another. Here each byte
has its place beforehand, so threads can fill the file in any order.
"""

from __future__ import annotations

import io
import math
import pickle
import struct
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...tensors.dtypes import BF16, F16, F32
from ...tensors.tensor import Tensor
from ..plan import Late, OutputFile, Segment, size_of

ALIGNMENT = 64
"""As torch aligns each member, so that it can be mapped."""
_STORAGES = {F32: "FloatStorage", F16: "HalfStorage", BF16: "BFloat16Storage"}
_MAX_16, _MAX_32 = 0xFFFF, 0xFFFFFFFF
"""A zip field with this value says that the real one is in a zip64 record."""
_ZIP64_VERSION = 45
_EPOCH = 33
"""1 January 1980, the first date that a zip can hold. Equal input must give equal bytes."""


def torch_file(name: str, tree: Mapping[str, Any]) -> OutputFile:
    """`tree` holds plain data, tensors, namespaces and dicts of them. A tensor or list is stored only once."""
    keys: dict[Tensor, str] = {}
    pickled = pickle.PROTO + b"\x02" + _pickled(tree, keys, {}) + pickle.STOP  # torch's safe loader knows no later.
    members: dict[str, bytes | Tensor] = {"data.pkl": pickled, "byteorder": b"little", "version": b"3\n"}
    members |= {f"data/{key}": tensor for tensor, key in keys.items()}
    return OutputFile(name, _zip({f"archive/{path}": content for path, content in members.items()}))


def _pickled(value: Any, keys: dict[Tensor, str], memo: dict[int, bytes]) -> bytes:
    """Written as opcodes, since `pickle` can only name what it can import."""
    if isinstance(value, Tensor):
        return _tensor(value, keys.setdefault(value, str(len(keys))))
    if isinstance(value, Namespace):
        empty = _global("argparse", "Namespace") + pickle.EMPTY_TUPLE + pickle.NEWOBJ
        return empty + _pickled(vars(value), keys, memo) + pickle.BUILD
    if isinstance(value, Mapping):
        items = b"".join(_plain(key) + _pickled(item, keys, memo) for key, item in value.items())
        return pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
    if not isinstance(value, list):
        return _plain(value)
    if id(value) in memo:
        return pickle.LONG_BINGET + memo[id(value)]
    return _plain(value) + pickle.LONG_BINPUT + memo.setdefault(id(value), len(memo).to_bytes(4, "little"))


def _tensor(tensor: Tensor, key: str) -> bytes:
    kind = _global("torch", _STORAGES[tensor.dtype])
    storage = _tuple(_plain("storage"), kind, *map(_plain, (key, "cpu", tensor.size))) + pickle.BINPERSID
    strides = tuple(math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape)))
    no_hooks = _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = _tuple(storage, *map(_plain, (0, tensor.shape, strides, False)), no_hooks)
    return _global("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE


def _plain(value: Any) -> bytes:
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, protocol=2)
    pickler.fast = True  # No memo, so that fragments can be joined.
    pickler.dump(value)
    return buffer.getvalue()[2:-1]


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


@dataclass(frozen=True)
class _Member:
    path: bytes
    size: int
    offset: int
    """Of its local header."""
    position: int
    """Of its content among the file's segments."""

    def after_checksum(self, extra: bytes) -> bytes:
        """The fields that the local header and the directory share."""
        size = min(self.size, _MAX_32)
        return struct.pack("<IIHH", size, size, len(self.path), len(extra))

    def zip64(self, *more: int) -> bytes:
        large = [value for value in (self.size, self.size, *more) if value >= _MAX_32]
        return struct.pack(f"<HH{len(large)}Q", 1, 8 * len(large), *large) if large else b""


_BEFORE_CHECKSUM = struct.pack("<5H", _ZIP64_VERSION, 0, 0, 0, _EPOCH)
_LOCAL_START = b"PK\3\4" + _BEFORE_CHECKSUM
_LOCAL_BYTES = 30


def _zip(contents: Mapping[str, bytes | Tensor]) -> list[Segment]:
    segments: list[Segment] = []
    members, offset = [], 0
    for path, content in contents.items():
        member = _Member(path.encode(), size_of(content), offset, len(segments) + 3)
        padding = -(offset + _LOCAL_BYTES + len(member.path) + len(member.zip64()) + 4) % ALIGNMENT
        extra = member.zip64() + b"FB" + struct.pack("<H", padding) + bytes(padding)
        checksum = Late(4, partial(_checksum, member))
        segments += [_LOCAL_START, checksum, member.after_checksum(extra) + member.path + extra, content]
        members.append(member)
        offset += sum(map(size_of, segments[-4:]))
    directory = partial(_directory, members)
    size = len(directory([0] * len(segments)))
    return [*segments, Late(size, directory), _end(len(members), size, offset)]


def _checksum(member: _Member, checksums: Sequence[int]) -> bytes:
    return struct.pack("<I", checksums[member.position])


def _directory(members: Sequence[_Member], checksums: Sequence[int]) -> bytes:
    parts = []
    for member in members:
        extra = member.zip64(member.offset)
        parts += [b"PK\1\2", struct.pack("<H", _ZIP64_VERSION), _BEFORE_CHECKSUM, _checksum(member, checksums)]
        parts += [member.after_checksum(extra), struct.pack("<10xI", min(member.offset, _MAX_32)), member.path, extra]
    return b"".join(parts)


def _end(count: int, size: int, offset: int) -> bytes:
    """The zip64 end record, its locator and the classic one. torch writes all three, however small the file."""
    record = struct.pack("<QHH8x4Q", 44, _ZIP64_VERSION, _ZIP64_VERSION, count, count, size, offset)
    locator = struct.pack("<4xQI", offset + size, 1)
    classic = struct.pack("<4xHHII2x", *[min(count, _MAX_16)] * 2, min(size, _MAX_32), min(offset, _MAX_32))
    return b"PK\6\6" + record + b"PK\6\7" + locator + b"PK\5\6" + classic
