"""Models on the Hugging Face hub, pinned to one commit."""

from __future__ import annotations

import posixpath

from ..common.errors import InputError
from ..tensors.stored import ByteSource
from .hub_file import HubFile
from .hub_snapshot import Snapshot
from .location import Location


class HubLocation(Location):
    def __init__(self, snapshot: Snapshot, path: str, stream: bool, opened: dict[str, str] | None = None) -> None:
        super().__init__(opened)
        self.snapshot, self.path, self.stream = snapshot, path, stream
        self.warnings = snapshot.warnings

    def __str__(self) -> str:
        return f"hf://{self.snapshot.repo}@{self.snapshot.commit}/{self.path}".rstrip("/")

    @property
    def name(self) -> str:
        return posixpath.basename(self.path or self.snapshot.repo)

    @property
    def parent(self) -> Location:
        return HubLocation(self.snapshot, posixpath.dirname(self.path), self.stream, self.opened)

    def is_file(self) -> bool:
        return self.path in self.snapshot.sizes

    def is_dir(self) -> bool:
        return not self.path or bool(self.names())

    def names(self) -> list[str]:
        prefix = self.path and f"{self.path}/"
        return sorted({path[len(prefix) :].split("/")[0] for path in self.snapshot.sizes if path.startswith(prefix)})

    def _child(self, name: str) -> Location:
        return HubLocation(self.snapshot, posixpath.normpath(posixpath.join(self.path, name)), self.stream, self.opened)

    def _open(self) -> ByteSource:
        if not self.is_file():
            offline = self.snapshot.offline
            raise InputError(f"{self} is missing{f' from the cache, and {offline}' if offline else ''}.")
        return HubFile(str(self), self.snapshot, self.path, self.stream)
