"""Whether a local path is, or holds, a file that the job reads. Mounts and links give one file many paths."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

Inode = tuple[int, int]


def inode_of(path: Path) -> Inode | None:
    """None if nothing is there, or the volume has no inodes."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else None


class SourceFiles:
    def __init__(self, addresses: Iterable[str]) -> None:
        given = [Path(address) for address in addresses if os.path.lexists(address)]
        # A link is as much a part of the source as the file that it leads to.
        links = {Path(os.path.realpath(path.parent), path.name) for path in given}
        self._paths = links | {Path(os.path.realpath(path)) for path in given}
        self._folders = {folder: inode_of(folder) for folder in {up for path in self._paths for up in path.parents}}
        self._marks = set(map(_mark, self._paths)) - {None}

    def lie_in(self, folder: Path) -> bool:
        inode = inode_of(folder)
        return folder in self._folders or (inode is not None and inode in self._folders.values())

    def include(self, file: Path) -> bool:
        """A second hard link is not the source: that survives it."""
        folder = inode_of(file.parent)
        namesakes = (path for path in self._paths if path.name == file.name)
        same_name = folder is not None and any(self._folders[path.parent] == folder for path in namesakes)
        return file in self._paths or same_name or _mark(file) in self._marks


def _mark(file: Path) -> tuple[int, ...] | None:
    """Tells a file that has one name. It leaves out the device, which differs between two mounts of one share."""
    try:
        status = os.lstat(file)
    except OSError:
        return None
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status.st_nlink == 1 else None
