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
        """Take the lock, and undo a publication that was cut off halfway."""
        while not self.locked:
            self.path.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # The job before may be removing the folder right now.
                self._take_lock()
        if self._moves.exists():
            self._undo([(self.path / source, self.path / target) for source, target in _first_line(self._moves) or ()])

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
        remove = not keep and not self._moves.exists()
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
                os.fsync(file.fileno())
            for source, target in moves:
                os.rename(source, target)
            for folder in {path.parent for move in moves for path in move}:
                disk.sync_folder(folder)
        except BaseException:
            self._undo(moves)
            raise
        self._moves.unlink()
        self._journal.unlink()

    def _undo(self, moves: Sequence[tuple[Path, Path]]) -> None:
        for source, target in reversed(moves):
            if os.path.lexists(target) and not os.path.lexists(source):
                os.rename(target, source)
        self._moves.unlink(missing_ok=True)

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
