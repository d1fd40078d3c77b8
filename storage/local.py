"""Reading from the local filesystem."""

from __future__ import annotations

import functools
import os
import stat
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..common.errors import InputError, StorageError
from ..tensors import kernels
from ..tensors.dtypes import Array
from ..tensors.stored import ByteSource
from .disk import BINARY
from .location import STAMP, Location
from .stopping import check_stop

OPEN_FILES = 48
"""Checkpoints come in up to a thousand files, and a process may be allowed only 256."""


def _identity(status: os.stat_result) -> str:
    """Tools copy sizes and times along with a file, but none can set its inode or the time that this last changed."""
    return f"{status.st_size}:{status.st_mtime_ns}{STAMP}{status.st_ino}:{status.st_ctime_ns}"


def _is_unchanged(before: os.stat_result, now: os.stat_result) -> bool:
    """A new or lost name, owner or mode also moves the time of the last change, but no byte."""
    if (before.st_size, before.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
        return False
    relabelled = any(
        getattr(before, part) != getattr(now, part) for part in ("st_nlink", "st_mode", "st_uid", "st_gid")
    )
    return before.st_ino == now.st_ino and (before.st_ctime_ns == now.st_ctime_ns or relabelled)


class _Descriptor:
    """Closes when the cache and the last thread have let go of it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.lock = threading.Lock()

    def __del__(self, close=os.close) -> None:  # type: ignore[no-untyped-def]  # `os` may be gone at exit
        close(self.number)

    def read_some(self, out: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.number, [out], offset)
        with self.lock, open(self.number, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(out)


@functools.lru_cache(OPEN_FILES)
def _descriptor(path: str, token: bytes) -> _Descriptor:
    """`token` keeps apart the files that have stood at one path."""
    return _Descriptor(os.open(path, os.O_RDONLY | BINARY))


def close_files() -> None:
    """Let go of every source file, since Windows cannot move or delete one that is open."""
    _descriptor.cache_clear()


class LocalFile(ByteSource):
    """Read into the caller's buffers, never mapped: mapped pages would count as resident memory."""

    def __init__(self, path: Path) -> None:
        self.name, self.path, self._token = str(path), os.path.abspath(path), os.urandom(8)
        try:
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise InputError(f"{path} is not a regular file.")
            descriptor = _descriptor(self.path, self._token)
            status = os.fstat(descriptor.number)
        except FileNotFoundError:
            cause = "is a link to a file that is gone" if path.is_symlink() else "is missing"
            raise InputError(f"{path} {cause}. Download or copy it again.") from None
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        self.size, self.identity = status.st_size, _identity(status)
        self._status: os.stat_result | None = status

    def __getstate__(self) -> dict[str, Any]:
        """Another machine may see the same file under another inode."""
        return {**vars(self), "_status": None}

    def _has_changed(self, descriptor: _Descriptor) -> bool:
        now = os.fstat(descriptor.number)
        if self._status is None:
            return _identity(now).partition(STAMP)[0] != self.identity.partition(STAMP)[0]
        return not _is_unchanged(self._status, now)

    def read(self, offset: int, size: int) -> bytes:
        """A large header is spared its copy. The general way reports errors and changes."""
        size = min(size, self.size - offset)
        if size > self.block_bytes and hasattr(os, "pread"):
            with suppress(OSError):
                descriptor = _descriptor(self.path, self._token)
                data = os.pread(descriptor.number, size, offset)
                if len(data) == size and not self._has_changed(descriptor):
                    return data
        return super().read(offset, size)

    def read_into(self, out: memoryview, offset: int) -> None:
        check_stop()
        try:
            descriptor = _descriptor(self.path, self._token)
            while out and (count := descriptor.read_some(out, offset)):
                out, offset = out[count:], offset + count
            changed = bool(out) or self._has_changed(descriptor)
        except OSError as error:
            raise StorageError(f"Cannot read {self.name}: {error.strerror}.") from None
        if changed:
            raise self.changed()

    def read_rows(self, out: Array, offset: int, stride: int) -> None:
        if stride - out.shape[1] < 4096:  # Reading across so small a gap costs less than a system call.
            return super().read_rows(out, offset, stride)
        self.read_into(out[0].data, offset)  # This also reports errors and changes.
        descriptor = _descriptor(self.path, self._token)
        for row in range(1 + kernels.read_rows(descriptor.number, out[1:], offset + stride, stride), len(out)):
            self.read_into(out[row].data, offset + row * stride)


class LocalLocation(Location):
    """Links are not resolved: in a hub cache only the link has the file's name and its neighbours."""

    def __init__(self, path: str | os.PathLike[str], opened: dict[str, str] | None = None) -> None:
        super().__init__(opened)
        self.path = Path(path)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def address(self) -> str:
        return os.path.abspath(self.path)

    @property
    def name(self) -> str:
        return os.path.basename(self.address)

    @property
    def parent(self) -> Location:
        return LocalLocation(self.path / ".." if self.path.name in ("", "..") else self.path.parent, self.opened)

    def is_file(self) -> bool:
        """True for a broken link too, so that opening it can say what is wrong."""
        return os.path.lexists(self.path) and not self.is_dir()

    def is_dir(self) -> bool:
        return os.path.isdir(self.path)

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.path)) if self.is_dir() else []
        except OSError as error:
            raise InputError(f"Cannot list {self.path}: {error.strerror}.") from None

    def _child(self, name: str) -> Location:
        return LocalLocation(self.path / name, self.opened)

    def _open(self) -> ByteSource:
        return LocalFile(self.path)
