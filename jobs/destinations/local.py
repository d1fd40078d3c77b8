"""Writing an output to the local filesystem: stage, sync, then publish."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ...common.errors import DiskFullError
from ...runtime_formats.manifest import Manifest, crc32_of, manifest_name
from ...runtime_formats.plan import Plan
from ...storage import disk
from ...storage.local import LocalFile, LocalLocation, close_files
from ...storage.location import Location
from ..pieces import Piece, Receipt, Sink
from .base import Destination, Patch
from .overwrite import CLUTTER, STAGING, files_to_replace, overlaps_source, whole_export
from .workspace import Workspace


class LocalDestination(Destination):
    """A folder is staged beside itself and swapped by rename. Where it must stay put, and for a single file and its
    neighbours, the files are moved one by one: the entry file is the first to go and the last to come."""

    def __init__(self, path: str | os.PathLike[str], single_file: bool) -> None:
        self.given, self.single_file = Path(path), single_file
        # A link to a folder is followed, so that the export lands on the disk that it leads to.
        self.path = self.given.parent.resolve() / self.given.name if single_file else self.given.resolve()
        self.name = self.path.name
        self.folder = self.path.parent if single_file else self.path
        self._inside = not single_file and self._must_stay()
        hidden = self.path / STAGING if self._inside else self.path.parent / f".{self.name}{STAGING}"
        self._workspace = Workspace(hidden, str(self))
        self._created = [folder for folder in hidden.parents if not os.path.lexists(folder)]
        self._manifest = manifest_name(self.name, single_file)

    def __str__(self) -> str:
        return str(self.given)

    def _must_stay(self) -> bool:
        """Empty folders keep their owner and mode; mount points and working directories cannot be swapped."""
        names = set(LocalLocation(self.path).names())
        return os.path.isdir(self.path) and (
            STAGING in names
            or names <= CLUTTER
            or _is_mount_point(self.path)
            or not all(os.access(folder, os.W_OK) for folder in (self.path, self.path.parent))
            or self.path == Path.cwd()
        )

    def current(self) -> Manifest | None:
        self._recover()
        return whole_export(LocalLocation(self.given), self.single_file)

    def check(self, plan: Plan, force: bool, sources: Collection[str]) -> None:
        self._plan, self._force = plan, force
        self._sources = {Path(os.path.realpath(source)) for source in sources}
        self._recover()
        self._replaced()

    def _recover(self) -> None:
        """Tidy up after a job that was killed while it published."""
        if os.path.isdir(self._workspace.path):
            with disk.writing(self):
                self._workspace.acquire()
                self._workspace.release(keep=self._workspace.resumable)

    def _replaced(self) -> list[str]:
        if not self.single_file and any(self.path in source.parents for source in self._sources):
            raise overlaps_source(self, "holds")
        replaced = files_to_replace(LocalLocation(self.given), self.single_file, self._plan, self._force)
        for name in replaced:
            if (self.folder / name).resolve() in self._sources:
                raise overlaps_source(name, "is part of")
        return replaced

    def shortage(self, plan: Plan) -> str | None:
        existing = next(folder for folder in self._workspace.path.parents if os.path.exists(folder))
        staged = (self._workspace.new / file.name for file in plan.files)
        reserved = sum(getattr(file.stat(), "st_blocks", 0) * 512 for file in staged if os.path.exists(file))
        with disk.writing(self):
            usage = shutil.disk_usage(existing)
        if not usage.total or plan.size - reserved <= usage.free:  # Some network volumes report no size at all.
            return None
        return (
            f"{self} needs {plan.size / 1e6:,.0f} MB, but {existing} has only {usage.free / 1e6:,.0f} MB free. "
            "Free some room, or choose another disk."
        )

    def begin(self, plan: Plan, pieces: Sequence[Piece], key: str | None) -> tuple[Sink, dict[int, Receipt]]:
        workspace = self._workspace
        with disk.writing(self):
            workspace.acquire()
            self._replaced()  # Another job may have published since the check.
            journal = workspace.resume(key)
            if message := self.shortage(plan):
                raise DiskFullError(message)
            for file in plan.files:
                (workspace.new / file.name).parent.mkdir(parents=True, exist_ok=True)
                disk.allocate(workspace.new / file.name, file.size)
        staged = {file.name: LocalFile(workspace.new / file.name) for file in plan.files} if journal else {}
        written = {index: receipt for index, receipt in journal.items() if _intact(pieces[index], receipt, staged)}
        return disk.FolderSink(workspace.new, str(self)), written

    def record(self, index: int, receipt: Receipt) -> None:
        with disk.writing(self):
            self._workspace.record(index, receipt)

    def complete(self, receipts: Mapping[int, Receipt], patches: Sequence[Patch], manifest: bytes) -> None:
        new = self._workspace.new
        with disk.writing(self):
            (new / self._manifest).write_bytes(manifest)
            for name in [*(file.name for file in self._plan.files), self._manifest]:
                with disk.opened(new / name, os.O_WRONLY) as descriptor:
                    for patch in patches:
                        if patch.name == name:
                            disk.write_at(descriptor, patch.data, patch.offset)
                    os.fsync(descriptor)
            disk.sync_folder(new)

    def staged(self) -> Location:
        return LocalLocation(self._workspace.new / self.name if self.single_file else self._workspace.new)

    def publish(self) -> None:
        new, old = self._workspace.new, self._workspace.old
        replaced = self._replaced()  # The user may have put something there meanwhile.
        close_files()
        with disk.writing(self):
            if self.single_file or self._inside:
                entry, *others = dict.fromkeys(file.name.partition("/")[0] for file in self._plan.files)
                old.mkdir(exist_ok=True)
                moves = [(self.folder / name, old / name) for name in replaced]
                moves += [(new / name, self.folder / name) for name in (*others, self._manifest, entry)]
            elif self.path.exists():
                shutil.rmtree(old, ignore_errors=True)
                shutil.copymode(self.path, new)
                moves = [(self.path, old), (new, self.path)]
            else:
                moves = [(new, self.path)]
            self._workspace.move(moves)

    def close(self, keep: bool) -> None:
        close_files()
        self._workspace.release(keep and self._workspace.resumable)
        with suppress(OSError):  # Only empty ones go.
            for folder in self._created:
                folder.rmdir()


def _intact(piece: Piece, receipt: Receipt, staged: Mapping[str, LocalFile]) -> bool:
    """Whether a piece in the journal really reached the disk. Reading it back spares every job a sync per piece."""
    found = [
        [
            crc32_of(staged[file.name], file.offsets[part.position] + part.begin, part.end - part.begin)
            for part in piece.fragments(file)
        ]
        for file in piece.files
    ]
    return found == receipt.checksums


def _is_mount_point(path: Path) -> bool:
    """os.path.ismount misses a bind mount within one filesystem, which is how containers get their folders."""
    with suppress(OSError):
        escaped = os.fsencode(path).replace(b"\\", b"\\134").replace(b" ", b"\\040")
        if any(line.split(b" ")[4] == escaped for line in Path("/proc/self/mountinfo").read_bytes().splitlines()):
            return True
    return os.path.ismount(path)
