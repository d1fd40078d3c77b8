"""What the writer asks of the place that an export goes to.

An output is old, new or visibly absent, never mixed. Between `begin` and `publish`, nothing shows under its name.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ...runtime_formats.manifest import Manifest
from ...runtime_formats.plan import Plan
from ...storage.location import Location
from ..pieces import Piece, Receipt, Schedule, Sink
from .overwrite import manifest_at, namesakes, whole_export


class Patch(NamedTuple):
    name: str
    offset: int
    data: bytes


class Destination(ABC):
    """A folder, or a single file with its neighbours. `str()` gives the path as the user did."""

    name: str
    """The last component of the path."""
    single_file: bool
    can_patch = True
    """If not, the writer makes files with late segments twice: first only to learn their checksums."""
    is_ordered = False
    """Whether a file's bytes must arrive in order, and so from this machine."""

    @property
    def digest(self) -> str | None:
        """That of the output as it stands now, if the storage names outputs so."""
        return None

    def usage(self, plan: Plan) -> Sequence[str]:
        """The shell commands that use the output."""
        return plan.usage(str(self))

    def survey(self, plan: Plan, pieces: Sequence[Piece], schedule: Schedule) -> None:  # noqa: B027
        """Learn what `begin` must know of the bytes, if anything."""

    def least_span(self, size: int) -> int:
        """The shortest write allowed in a file of `size` bytes, except at its end."""
        return 0

    def shortage(self, plan: Plan) -> str | None:
        """A message, if it is known that there is too little room."""
        return None

    @abstractmethod
    def location(self) -> Location:
        """The output as it stands now, if it does."""

    @abstractmethod
    def recover(self) -> None:
        """Tidy up after a job that was killed while it published. Nothing else before `begin` changes anything."""

    def is_half_published(self) -> bool:
        """Whether `recover` would put an earlier output back. Until then, what stands here cannot be judged."""
        return False

    def earlier(self) -> Manifest | None:
        """The manifest of the export that stands here, whole or not, unless one that was split otherwise does too."""
        if namesakes(self.location(), self.single_file):
            return None
        return manifest_at(self.location(), self.single_file)

    def holds_whole_export(self) -> bool:
        """Whether an export stands here, however it was split, and has all its files with their sizes."""
        output = self.location()
        found = namesakes(output, self.single_file)
        if manifest_at(output, self.single_file):
            found.append(output)
        return bool(found) and all(whole_export(each, self.single_file) for each in found)

    @abstractmethod
    def check(self, plan: Plan, force: bool, sources: Collection[str]) -> None:
        """Raise InputError unless `plan` may be written here. `sources` are the addresses of the files being read."""

    @abstractmethod
    def begin(self, plan: Plan, pieces: Sequence[Piece], key: str | None) -> tuple[Sink, dict[int, Receipt]]:
        """Stage the files. Returns the pieces that an interrupted job with the same `key` had safely written."""

    @abstractmethod
    def record(self, index: int, receipt: Receipt) -> None:
        """Note that a piece is written, for a later job to resume from. Called from one thread."""

    @abstractmethod
    def complete(self, receipts: Mapping[int, Receipt], patches: Sequence[Patch], manifest: bytes) -> None:
        """Finish the staged files, durably."""

    @abstractmethod
    def staged(self) -> Location:
        """The completed output, to verify before it is published."""

    @abstractmethod
    def amend(self, manifest: bytes) -> None:
        """Have this manifest published in place of the one that `complete` was given."""

    @abstractmethod
    def restate(self, manifest: bytes) -> None:
        """Replace the manifest of the export that stands here, and no other file. It is a job of its own."""

    @abstractmethod
    def publish(self) -> None: ...

    @abstractmethod
    def close(self, keep: bool) -> None:
        """End the job, however far it came. `keep` leaves unpublished work to resume from."""
