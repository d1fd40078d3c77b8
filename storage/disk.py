"""System calls for writing at disk speed, each with a fallback for the systems and volumes that lack it."""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import DiskFullError, InputError, StorageError
from ..tensors.scratch import PAGE

BINARY = getattr(os, "O_BINARY", 0)
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FORBIDDEN = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP)


@contextmanager
def writing(output: object) -> Iterator[None]:
    """Turn the system's errors into ours."""
    try:
        yield
    except OSError as error:
        message = f"Cannot write {output}: {error.strerror or error}."
        if error.errno in _FULL:
            raise DiskFullError(f"{message} Free some room, or choose another disk.") from None
        if error.errno in _FORBIDDEN:
            raise InputError(f"{message} Choose an output in a folder that this user may write to.") from None
        raise StorageError(message) from None


@contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags | BINARY, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    """Seek and write, which every system has. Threads never share a descriptor."""
    os.lseek(descriptor, offset, os.SEEK_SET)
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def allocate(path: Path, size: int) -> None:
    """Create a file of `size` bytes. Reserved blocks let direct writes run side by side.

    In memory, reserving is most of the work of writing, and would keep all but one core waiting.
    """
    with opened(path, os.O_WRONLY | os.O_CREAT) as descriptor:
        if sys.platform == "linux" and sys.maxsize > 2**32 and size and not _lies_in_memory(descriptor):
            # Not os.posix_fallocate: where the volume lacks the call, glibc imitates it by writing to every block.
            libc = ctypes.CDLL(None, use_errno=True)
            if libc.fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size)) and ctypes.get_errno() in _FULL:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        os.ftruncate(descriptor, size)


def _lies_in_memory(descriptor: int) -> bool:
    """Only files on Linux's tmpfs have seals."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            return fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) >= 0
    return False


def sync(descriptor: int) -> None:
    """On macOS, fsync stops at the drive's own cache."""
    if sys.platform == "darwin":
        import fcntl

        with suppress(OSError):  # Network volumes lack it.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_folder(path: Path) -> None:
    with suppress(OSError), opened(path, os.O_RDONLY) as descriptor:  # Windows and some network volumes cannot.
        sync(descriptor)


def copy_access(old: Path, new: Path, extra_mode: int = 0) -> bool:
    """Give `new` the mode, owner and access lists of `old`. False if this user or the volume cannot give them all."""
    status, whole = os.stat(old), True
    steps = [functools.partial(os.chmod, new, stat.S_IMODE(status.st_mode) | extra_mode)]
    if sys.platform != "win32":
        steps[:0] = [functools.partial(os.chown, new, *ids) for ids in ((-1, status.st_gid), (status.st_uid, -1))]
    if sys.platform == "linux":
        with suppress(OSError):
            lists = [name for name in os.listxattr(old) if name.startswith("system.")]
            steps[:0] = [functools.partial(os.setxattr, new, name, os.getxattr(old, name)) for name in lists]
    for step in steps:
        try:
            step()
        except OSError:
            whole = False
    return whole


def check_writable(path: Path) -> None:
    """Raise the OSError that making a file or folder at `path` would, but make nothing."""
    with suppress(FileNotFoundError):
        os.lstat(path)  # For a name that is too long, a loop of links, or a file in place of a folder.
    existing = next(folder for folder in path.parents if os.path.lexists(folder))
    if not os.access(existing, os.W_OK | os.X_OK):
        raise OSError(errno.EACCES, f"{existing} is read-only, or closed to this user")


def try_lock(descriptor: int) -> bool:
    """Lock a file until it is closed. False if another process holds it; true also if the volume has no locks."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


@dataclass
class FolderSink:
    """Writes past the page cache, whose dirty pages would count against a container's memory."""

    folder: Path
    output: str
    direct: bool = hasattr(os, "O_DIRECT")

    def write(self, name: str, offset: int, data: memoryview) -> str:
        with writing(self.output):
            done = self._write_direct(self.folder / name, offset, data[: len(data) // PAGE * PAGE])
            if done < len(data):
                self._write_buffered(self.folder / name, offset + done, data[done:])
        return ""

    def _write_direct(self, path: Path, offset: int, data: memoryview) -> int:
        if not (self.direct and data):
            return 0
        try:
            with opened(path, os.O_WRONLY | getattr(os, "O_DIRECT", 0)) as descriptor:
                _write_in_turn(descriptor, path, data, offset)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
            self.direct = False
            return 0
        return len(data)

    @staticmethod
    def _write_buffered(path: Path, offset: int, data: memoryview) -> None:
        with opened(path, os.O_WRONLY) as descriptor:
            _write_in_turn(descriptor, path, data, offset)
            if len(data) >= PAGE:
                os.fsync(descriptor)
                if hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(descriptor, offset, len(data), os.POSIX_FADV_DONTNEED)


def _write_in_turn(descriptor: int, path: Path, data: memoryview, offset: int) -> None:
    """tmpfs takes one write to a file at a time. A thread that waited for that in the kernel would spin, not sleep."""
    with _turn_at(path) if _lies_in_memory(descriptor) else nullcontext():
        write_at(descriptor, data, offset)


@functools.lru_cache(64)
def _turn_at(path: Path) -> threading.Lock:
    return threading.Lock()
