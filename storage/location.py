"""A file or folder on any storage: all that a reader knows about where a checkpoint lies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import PurePosixPath, PureWindowsPath

from ..common import limits
from ..common.errors import InputError
from ..tensors.stored import ByteSource

STAMP = "#"
"""In a file's identity, what follows this mark tells the file from its faithful copies."""


class Location(ABC):
    """`str()` of a location is for messages and manifests, and holds no credentials."""

    warnings: tuple[str, ...] = ()
    """Doubts whether this is what the user named."""

    def __init__(self, opened: dict[str, str] | None = None) -> None:
        self.opened = {} if opened is None else opened
        """The identity, by address, of each file opened through this location or one derived from it."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> Location: ...

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def is_dir(self) -> bool: ...

    @abstractmethod
    def names(self) -> list[str]:
        """The sorted names of a folder's files and folders. Empty for anything else."""

    @abstractmethod
    def _child(self, name: str) -> Location: ...

    @abstractmethod
    def _open(self) -> ByteSource: ...

    @property
    def address(self) -> str:
        """What finds this location again, from any working directory."""
        return str(self)

    @property
    def folder(self) -> Location:
        """This location if it is a folder, else the folder that holds it."""
        return self if self.is_dir() else self.parent

    def __truediv__(self, name: str) -> Location:
        """A file below this folder. Names come from checkpoints, so one that leads out is refused."""
        if "\0" in name or any(
            path.anchor or ".." in path.parts for path in (PurePosixPath(name), PureWindowsPath(name))
        ):
            raise InputError(f"The file name {name!r} leads out of {self}. A checkpoint may only name its own files.")
        return self._child(name)

    def open(self) -> ByteSource:
        """Raises InputError if the file is missing or unreadable."""
        source = self._open()
        self.opened[self.address] = source.identity
        return source

    def read_bytes(self, limit: int = limits.JSON_BYTES) -> bytes:
        """All of a small file, unless it is what a failed download leaves."""
        source = self.open()
        limits.within(f"The size of {self}", source.size, limit)
        data = source.read(0, source.size)
        refuse_failed_download(data, str(self))
        return data


def refuse_failed_download(start: bytes, name: str) -> None:
    """Recognise, from a file's first bytes, what downloads leave in its place."""
    start = start[:64].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
    if start.startswith((b"<!doctype", b"<html", b"<?xml")):
        raise InputError(
            f"{name} is an HTML or XML page, probably an error or a login page saved by a failed download. "
            "Download the file again."
        )
