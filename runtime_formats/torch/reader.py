"""Reading what `torch.save` wrote, in the zip form and the legacy form, as plain data and lazy tensors."""

from __future__ import annotations

import io
import zlib
from collections.abc import Callable
from typing import IO, Any

import ml_dtypes
import numpy as np

from ...common import limits
from ...common.errors import InputError, damaged
from ...storage.location import Location, refuse_failed_download
from ...tensors.dtypes import DType
from ...tensors.stored import ByteSource, Stream
from ...tensors.tensor import Tensor
from .archive import ZIP_MAGIC, Member, Span, zip_entries
from .state import state_dict
from .unpickler import Record, Unpickler
from .view import View

__all__ = ["Record", "dtype_of", "is_torch_file", "read_state_dict", "read_torch", "read_torch_bytes", "state_dict"]

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_STORAGE_CLASSES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
    "Untyped": "uint8",
}
_NEWER_DTYPES = ("uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")
_DTYPES = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in (*_STORAGE_CLASSES.values(), *_NEWER_DTYPES)}
_DTYPES |= {f"{prefix}Storage": _DTYPES[name] for prefix, name in _STORAGE_CLASSES.items()}


def is_torch_file(start: bytes) -> bool:
    """Going by a file's first 32 bytes or more."""
    return start.startswith(ZIP_MAGIC) or (start.startswith(b"\x80") and _LEGACY_MAGIC in start[:32])


def read_torch(file: Location) -> Any:
    """The saved object, as plain data, lazy tensors and inert `Record`s. Tied tensors are one object."""
    return read_torch_bytes(file.open())


def read_torch_bytes(source: ByteSource) -> Any:
    """As `read_torch`, for what need not be a whole file."""
    start = source.read(0, 64)
    refuse_failed_download(start, source.name)
    if not is_torch_file(start):
        cause = "it does not start as a file from torch.save does" if start else "it is empty"
        raise damaged(source.name, cause)
    return _read_zip(source) if start.startswith(ZIP_MAGIC) else _read_legacy(source)


def read_state_dict(file: Location) -> dict[str, Tensor]:
    return state_dict(read_torch(file), str(file))


class _Storage:
    def __init__(self, span: Span, dtype: DType, offset: int = 0) -> None:
        self.span, self.dtype, self.offset = span, dtype, offset


class _TorchUnpickler(Unpickler):
    def __init__(self, stream: IO[bytes], name: str, find_span: Callable[[str, int], Span]) -> None:
        super().__init__(stream, name)
        self._find_span = find_span
        self._views: dict[tuple[Any, ...], View] = {}
        self.storages: dict[str, _Storage] = {}

    def load(self) -> Any:
        tree = super().load()
        _name_tensors(tree)
        return tree

    def persistent(self, identifier: Any) -> Any:
        match identifier:
            case ("storage", Record() as kind, str(key), _, int(count), *legacy) if count >= 0:
                dtype = dtype_of(kind)
                if dtype is None:
                    raise InputError(f"{self.name} holds a {kind.name}, which weightcast cannot read.")
                if key not in self.storages:
                    self.storages[key] = _Storage(self._find_span(key, count * dtype.itemsize), dtype)
                offset = legacy[0][1] if legacy and legacy[0] else 0  # a storage that is part of another
                return _Storage(self.storages[key].span, dtype, offset)
            case ("module", kind, *_):
                return kind
        return super().persistent(identifier)

    def call(self, name: str, args: tuple[Any, ...]) -> Any:
        match name.removeprefix("torch._utils."), args:
            case "_rebuild_tensor_v2" | "_rebuild_tensor", (_Storage() as storage, *_):
                if len(args) < 7 or not args[6]:  # The seventh marks values as negated or conjugated.
                    return self._view(storage, storage.dtype, *args[1:4])
            case "_rebuild_tensor_v3", (_Storage() as storage, offset, shape, strides, _, _, Record() as kind):
                if (dtype := dtype_of(kind)) is not None:
                    return self._view(storage, dtype, offset, shape, strides)
            case "_rebuild_parameter" | "_rebuild_parameter_with_state", (tensor, *_):
                return tensor
            case "torch._tensor._rebuild_from_type_v2", (Record() as function, Record() as kind, tuple(inner), state):
                if function.name.startswith("torch._utils._rebuild_tensor"):
                    return self.call(function.name, inner)
                wrapper = Record(kind.name, inner)
                wrapper.state = state  # A DTensor keeps its shard here.
                return wrapper
            case "torch.Size", (tuple(sizes),):
                return sizes
        return super().call(name, args)

    def _view(self, storage: _Storage, dtype: DType, offset: int, shape: Any, strides: Any) -> View:
        if not len(shape) == len(strides) <= 32 or not all(
            type(value) is int and 0 <= value < 2**63 for value in (offset, storage.offset, *shape, *strides)
        ):
            raise damaged(self.name, "a tensor's shape, offset or strides are malformed")
        key = (storage.span, dtype, storage.offset + offset, tuple(shape), tuple(strides))
        if key not in self._views:
            view = self._views[key] = View(*key)
            if view.end > storage.span.size:
                raise damaged(self.name, f"a tensor of shape {list(shape)} reaches beyond its storage")
        return self._views[key]


def dtype_of(kind: Record) -> DType | None:
    """Of a global such as `torch.float32` or `torch.FloatStorage`."""
    return _DTYPES.get(kind.name.rpartition(".")[2])


def _name_tensors(tree: Any) -> None:
    """Name each tensor after its key, for messages."""
    pending, seen = [tree] if type(tree) is dict else [], {id(tree)}
    for holder in pending:
        for key, value in holder.items():
            if type(value) is View:
                value.christen(str(key)[:500])
            elif type(value) is dict and id(value) not in seen:
                seen.add(id(value))
                pending.append(value)


def _read_zip(file: ByteSource) -> Any:
    entries = zip_entries(file)
    if "constants.pkl" in entries:
        raise InputError(
            f"{file.name} is a TorchScript program, which weightcast does not read. Export from the checkpoint that "
            "it was traced from, or save its weights: torch.save(torch.jit.load(PATH).state_dict(), NEW_PATH)."
        )
    if "data.pkl" not in entries:
        raise InputError(f"{file.name} is a zip archive, but not one from torch.save. If it holds a model, unpack it.")
    if "byteorder" in entries and Member(file, entries["byteorder"]).read(0, 3) == b"big":
        raise _big_endian(file)

    def find_span(key: str, size: int) -> Span:
        entry = entries.get(f"data/{key}")
        if entry is None or entry.file_size < size:
            raise damaged(file.name, f"storage {key[:50]} is missing or too short")
        return Member(file, entry)

    member = Member(file, entries["data.pkl"])
    limits.within(f"The pickle size of {file.name}", member.size, limits.PICKLE_BYTES)
    data = member.read(0, member.size)
    if member.crc not in (0, zlib.crc32(data)):  # torch can be told to write no checksums
        raise damaged(file.name, "its pickle does not match its checksum")
    return _TorchUnpickler(io.BytesIO(data), file.name, find_span).load()


def _read_legacy(file: ByteSource) -> Any:
    """Five pickles, then each storage after its count of elements."""
    stream = io.BufferedReader(Stream(file), 256 << 10)
    unpickler = _TorchUnpickler(stream, file.name, lambda key, size: Span(file, size))
    _magic, _version, system = unpickler.load(), unpickler.load(), unpickler.load()
    if type(system) is dict and system.get("little_endian") is False:
        raise _big_endian(file)
    tree, keys = unpickler.load(), unpickler.load()
    if type(keys) is not list or any(type(key) is not str for key in keys) or set(keys) != set(unpickler.storages):
        raise damaged(file.name, "its list of storages does not match its tensors")
    end = stream.tell()
    for key in keys:
        span = unpickler.storages[key].span
        span.start = end + 8
        end = span.start + span.size
    if end > file.size:
        raise damaged(file.name, f"it has {file.size:,} bytes, but its tensors end at byte {end:,}", "cut short")
    if keys:  # One wrong size would shift all that follows it, and so the last count too.
        last = unpickler.storages[keys[-1]]
        if int.from_bytes(file.read(last.span.start - 8, 8), "little") * last.dtype.itemsize != last.span.size:
            raise damaged(file.name, "its storages do not have the sizes that its tensors give")
    return tree


def _big_endian(file: ByteSource) -> InputError:
    return InputError(
        f"{file.name} was saved on a big-endian machine. Load it with torch on this one, and save it again."
    )
