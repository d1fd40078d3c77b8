"""Writing an output to the local filesystem: stage, sync, then publish."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ...common.errors import DiskFullError
from ...runtime_formats.checksums import crc32_of
from ...runtime_formats.manifest import manifest_name
from ...runtime_formats.plan import Plan
from ...storage import disk
from ...storage.local import LocalFile, LocalLocation, close_files
from ...storage.location import Location
from ..pieces import Piece, Receipt, Sink
from .base import Destination, Patch
from .overwrite import CLUTTER, STAGING, files_to_replace, overlaps_source
from .source_files import SourceFiles
from .workspace import Workspace


class LocalDestination(Destination):
    """A folder is staged beside itself and swapped by rename. Where it must stay put, and for a single file and its
    neighbours, the files are moved one by one: the entry file is the first to go and the last to come."""

    def __init__(self, path: str | os.PathLike[str], single_file: bool) -> None:
        self.given, self.single_file = Path(path), single_file
        # A link to a folder is followed, so that the export lands on the disk that it leads to.
        self.folder = Path(os.path.realpath(self.given.parent if single_file else self.given))
        self.path = self.folder / self.given.name if single_file else self.folder
        self.name = self.path.name
        beside = Workspace(self.path.parent / f".{self.name}{STAGING}", str(self))
        self._inside = not single_file and not beside.is_unsettled and self._must_stay()
        self._workspace = Workspace(self.path / STAGING, str(self)) if self._inside else beside
        self._created = [folder for folder in self._workspace.path.parents if not os.path.lexists(folder)]
        self._manifest = manifest_name(self.name, single_file)

    def __str__(self) -> str:
        """A command would take a leading dash for a flag."""
        return os.path.join(os.curdir, self.given) if str(self.given).startswith("-") else str(self.given)

    def _must_stay(self) -> bool:
        """Empty folders keep their owner and mode; mount points and working directories cannot be swapped."""
        names = set(LocalLocation(self.path).names())
        return os.path.isdir(self.path) and (
            STAGING in names
            or names <= CLUTTER
            or _is_mount_point(self.path)
            or not all(os.access(folder, os.W_OK) for folder in (self.path, self.path.parent))
            or os.path.samefile(self.path, os.curdir)
        )

    def location(self) -> Location:
        return LocalLocation(self.given)

    def recover(self) -> None:
        if os.path.isdir(self._workspace.path):
            with disk.writing(self):
                try:
                    self._workspace.acquire()
                finally:
                    self._workspace.release(keep=self._workspace.resumable)

    def is_half_published(self) -> bool:
        return self._workspace.is_half_published

    def check(self, plan: Plan, force: bool, sources: Collection[str]) -> None:
        self._plan, self._force, self._sources = plan, force, SourceFiles(sources)
        self._names = [*(file.name for file in plan.files), self._manifest]
        if not self.is_half_published():
            self._replaced()
        with disk.writing(self):
            with suppress(FileNotFoundError):
                os.stat(self.folder)  # It may be a loop of links.
            disk.check_writable(self._workspace.path)

    def _replaced(self) -> list[str]:
        if any(map(self._sources.lie_in, [self._workspace.path, *([] if self.single_file else [self.path])])):
            raise overlaps_source(self, "holds")
        replaced = files_to_replace(self.location(), self.single_file, self._plan, self._force)
        for name in replaced:
            if self._sources.include(self.folder / name):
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
            replaced = self._replaced()  # Another job may have published since the check.
            journal = workspace.resume(key)
            if message := self.shortage(plan):
                raise DiskFullError(message)
            for name in self._names:
                (workspace.new / name).parent.mkdir(parents=True, exist_ok=True)
                (workspace.new / name).touch()
            self._inherit_access(replaced, stat.S_IRUSR | stat.S_IWUSR)  # What was private is not staged in the open.
            for file in plan.files:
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
            for name in self._names:
                with disk.opened(new / name, os.O_WRONLY) as descriptor:
                    for patch in patches:
                        if patch.name == name:
                            disk.write_at(descriptor, patch.data, patch.offset)
                    disk.sync(descriptor)
            disk.sync_folder(new)

    def staged(self) -> Location:
        return LocalLocation(self._workspace.new / self.name if self.single_file else self._workspace.new)

    def amend(self, manifest: bytes) -> None:
        with disk.writing(self):
            _write_durably(self._workspace.new / self._manifest, manifest)

    def restate(self, manifest: bytes) -> None:
        staged = self._workspace.path / self._manifest
        with disk.writing(self):
            try:
                self._workspace.acquire()
                _write_durably(staged, manifest)
                disk.copy_access(self.folder / self._manifest, staged)
                staged.replace(self.folder / self._manifest)
            finally:
                self._workspace.release(keep=self._workspace.resumable)

    def publish(self) -> None:
        replaced = self._replaced()  # The user may have put something there meanwhile.
        close_files()
        with disk.writing(self):
            shutil.rmtree(self._workspace.old, ignore_errors=True)
            self._inherit_access(replaced)
            if self.single_file or self._inside or not self._swap(replaced):
                self._move_files(replaced)

    def _inherit_access(self, replaced: Sequence[str], extra_mode: int = 0) -> None:
        """A file is as open as the one that it replaces, and a file of a new name as the least open of those."""
        files = {name: self.folder / name for name in replaced}
        modes = {name: file.stat().st_mode & 0o777 for name, file in files.items() if file.exists()}
        if not modes:
            return
        strictest, new = min(modes, key=lambda name: modes[name].bit_count()), self._workspace.new
        for name in self._names:
            disk.copy_access(files[name if name in modes else strictest], new / name, extra_mode)
        if not self.single_file:
            disk.copy_access(self.path, new, stat.S_IRWXU)

    def _swap(self, replaced: Sequence[str]) -> bool:
        """False, with nothing changed, where a new folder cannot stand in for the old one."""
        new, old = self._workspace.new, self._workspace.old
        moves = [(new, self.path)]
        if self.path.exists():
            # A subfolder has a mode of its own, and anything that is not replaced must stay.
            if set(os.listdir(self.path)) != set(replaced) or not disk.copy_access(self.path, new):
                return False
            moves.insert(0, (self.path, old))
        try:
            self._workspace.move(moves)
        except OSError:  # Some mounted buckets rename files, but no folders or only small ones.
            if self._workspace.is_unsettled or not new.exists():
                raise
            return False
        return True

    def _move_files(self, replaced: Sequence[str]) -> None:
        new, old = self._workspace.new, self._workspace.old
        entry, *others = self._names
        moves = [(self.folder / name, old / name) for name in replaced]
        self._workspace.move([*moves, *((new / name, self.folder / name) for name in (*others, entry))])
        for subfolder in sorted({parent for name in replaced for parent in Path(name).parents[:-1]}, reverse=True):
            with suppress(OSError):  # Only empty ones go.
                (self.folder / subfolder).rmdir()

    def close(self, keep: bool) -> None:
        close_files()
        self._workspace.release(keep and self._workspace.resumable)
        with suppress(OSError):  # Only empty ones go.
            for folder in self._created:
                folder.rmdir()


def _write_durably(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        disk.sync(file.fileno())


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
