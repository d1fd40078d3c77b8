"""Models on the Hugging Face hub, pinned to one commit."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass

from huggingface_hub import HfApi, errors

from ..common.errors import InputError, StorageError
from ..tensors.stored import ByteSource
from .hub_file import NETWORK_ERRORS, HubFile, cache_folder, refusal, status_of
from .location import Location
from .ranged import back_off

LOOKUP_ATTEMPTS = 3
LOOKUP_SECONDS = 20


@dataclass(frozen=True)
class Snapshot:
    repo: str
    revision: str
    commit: str
    sizes: Mapping[str, int | None]
    """Of every file, by path. Mirrors of the hub may list names alone."""
    offline: bool = False
    """If so, `sizes` lists only what the cache holds."""


def find_snapshot(repo: str, revision: str) -> Snapshot:
    """Ask the hub, or the cache when the hub cannot be reached."""
    for attempt in range(1, LOOKUP_ATTEMPTS + 1):
        try:
            info = HfApi().model_info(repo, revision=revision, files_metadata=True, timeout=LOOKUP_SECONDS)
            sizes = {file.rfilename: file.size for file in info.siblings or ()}
            return Snapshot(repo, revision, str(info.sha), sizes)
        except errors.HFValidationError:
            raise InputError(f"{repo} is neither a local path nor a valid Hugging Face id.") from None
        except NETWORK_ERRORS as error:
            if refused := refusal(error, repo, revision):
                raise refused from None
            if cached := _cached_snapshot(repo, revision):
                return cached
            if isinstance(error, errors.OfflineModeIsEnabled):
                raise InputError(
                    f"{repo} is not a local path, nor in the Hugging Face cache, and HF_HUB_OFFLINE forbids fetching "
                    "it. Check the path, or unset that variable."
                ) from None
            cause = status_of(error)
            if attempt < LOOKUP_ATTEMPTS:
                back_off(attempt)
    raise StorageError(
        f"{repo} is not a local path, nor in the Hugging Face cache, and the hub cannot be reached ({cause}). "
        "Check the path, then the network and HF_ENDPOINT."
    )


def _cached_snapshot(repo: str, revision: str) -> Snapshot | None:
    commit = revision
    with contextlib.suppress(OSError):
        commit = (cache_folder(repo) / "refs" / revision).read_text().strip()
    folder = cache_folder(repo) / "snapshots" / commit
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    return Snapshot(repo, revision, commit, sizes, offline=True) if sizes else None


class HubLocation(Location):
    def __init__(self, snapshot: Snapshot, path: str, stream: bool, opened: dict[str, str] | None = None) -> None:
        super().__init__(opened)
        self.snapshot, self.path, self.stream = snapshot, path, stream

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
        snapshot = self.snapshot
        if not self.is_file():
            offline = " from the cache, and the hub cannot be reached. Run again online" if snapshot.offline else ""
            raise InputError(f"{self} is missing{offline}.")
        size = snapshot.sizes[self.path]
        return HubFile(str(self), snapshot.repo, snapshot.revision, snapshot.commit, self.path, size, self.stream)
