"""The hidden folder in which one job stages a local output: its lock, its journal, and renames that can be undone."""

from __future__ import annotations

import errno
import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...common.errors import InputError, StorageError
from ...storage import disk
from ..pieces import Receipt


class Workspace:
    def __init__(self, path: Path, output: str) -> None:
        self.path, self.output = path, output
        self.new, self.old = path / "new", path / "old"
        self._journal, self._moves, self._lock = path / "journal", path / "moves", path / "lock"
        self._descriptor: int | None = None

    @property
    def locked(self) -> bool:
        return self._descriptor is not None

    def acquire(self) -> None:
        """Take the lock, and settle a publication that was cut off."""
        while not self.locked:
            self.path.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # The job before may be removing the folder right now.
                self._take_lock()
        if self.is_unsettled:
            self._settle()

    def _take_lock(self) -> None:
        descriptor = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            if not disk.try_lock(descriptor):
                raise StorageError(f"Another job is writing {self.output}. Wait for it to end.")
            if os.path.samestat(os.fstat(descriptor), os.stat(self._lock)):
                self._descriptor = descriptor
        finally:
            if not self.locked:
                os.close(descriptor)

    def release(self, keep: bool) -> None:
        """Unlock, and remove the folder unless it is to be kept or holds the only copy of an earlier output."""
        if self._descriptor is None:
            return
        remove = not keep and not self.is_unsettled
        if remove:
            self._clear()
            with suppress(OSError):
                self._lock.unlink()
        os.close(self._descriptor)
        self._descriptor = None
        if remove:
            with suppress(OSError):
                if os.name == "nt":  # where an open file cannot be deleted
                    self._lock.unlink()
                self.path.rmdir()

    def resume(self, key: str | None) -> dict[int, Receipt]:
        """The receipts that a job with this key left. Without such a job, start afresh."""
        receipts = {}
        if key is not None and self.new.is_dir() and _first_line(self._journal) == key:
            for line in self._journal.read_bytes().splitlines()[1:]:
                with suppress(ValueError):  # A kill may have torn a line.
                    index, checksums, tokens = json.loads(line)
                    receipts[index] = Receipt(checksums, tokens)
        else:
            self._clear()
            self._probe()
            self.new.mkdir()
            self._journal.write_text(json.dumps(key))
        return receipts

    @property
    def resumable(self) -> bool:
        return self._journal.exists()

    def record(self, index: int, receipt: Receipt) -> None:
        with self._journal.open("a") as journal:
            journal.write("\n" + json.dumps([index, receipt.checksums, receipt.tokens]))

    def move(self, moves: Sequence[tuple[Path, Path]]) -> None:
        """Do all of these renames or none. They are written down first, so that the next job can undo a half."""
        relative = [[os.path.relpath(path, self.path) for path in move] for move in moves]
        try:
            with self._moves.open("w") as file:
                json.dump(relative, file)
                file.flush()
                disk.sync(file.fileno())
            for source, target in moves:
                target.parent.mkdir(parents=True, exist_ok=True)
                os.rename(source, target)
            for folder in {path.parent for move in moves for path in move}:
                disk.sync_folder(folder)
        finally:
            self._settle()

    @property
    def is_unsettled(self) -> bool:
        return self._moves.exists()

    @property
    def is_half_published(self) -> bool:
        moves = self._noted_moves()
        return bool(moves) and not self._is_done(*moves[-1])

    def _noted_moves(self) -> list[tuple[Path, Path]]:
        noted = _first_line(self._moves) or ()
        return [(self._resolved(source), self._resolved(target)) for source, target in noted]

    def _resolved(self, relative: str) -> Path:
        return Path(os.path.normpath(self.path / relative))

    def _is_done(self, source: Path, target: Path) -> bool:
        """Judged by the end that lies in the workspace, since the user may have changed the output since."""
        return os.path.lexists(target) if target.is_relative_to(self.path) else not os.path.lexists(source)

    def _settle(self) -> None:
        """Finished publishing stands. Half of one is undone."""
        if self.is_half_published:
            self._undo([move for move in self._noted_moves() if self._is_done(*move)])
        elif self._noted_moves():
            self._journal.unlink(missing_ok=True)
        self._moves.unlink(missing_ok=True)

    def _undo(self, moves: Sequence[tuple[Path, Path]]) -> None:
        for source, target in reversed(moves):
            if os.path.lexists(source):
                raise InputError(
                    f"A job was killed while it published {self.output}, and {source} has been put there since. "
                    f"Move that away and run again. Meanwhile the earlier output is in {self.old}."
                )
            if os.path.lexists(target):
                source.parent.mkdir(parents=True, exist_ok=True)
                os.rename(target, source)

    def _clear(self) -> None:
        with suppress(OSError):
            self._journal.unlink()
        for folder in (self.new, self.old):
            shutil.rmtree(folder, ignore_errors=True)

    def _probe(self) -> None:
        """Find out now, not after an hour, whether the volume can write out of order and rename."""
        self.old.mkdir()
        try:
            with disk.opened(self.old / "probe", os.O_WRONLY | os.O_CREAT) as descriptor:
                disk.write_at(descriptor, b"1", 1)
                disk.write_at(descriptor, b"0", 0)
            os.rename(self.old / "probe", self.old / "renamed")
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EPERM, errno.ESPIPE, errno.EXDEV):
                raise
            raise InputError(
                f"The volume of {self.output} cannot seek or rename ({error.strerror}), as is usual for a mounted "
                "bucket. Give the output as s3://BUCKET/PATH, or export to a local disk."
            ) from None
        finally:
            shutil.rmtree(self.old, ignore_errors=True)


def _first_line(path: Path) -> Any:
    with suppress(OSError, ValueError), path.open() as file:
        return json.loads(file.readline())
    return None
