"""Calibration's folders in the user's cache, which let a later run go on where an earlier one stopped."""

from __future__ import annotations

import json
import os
import tempfile
import time
import weakref
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from shutil import disk_usage, rmtree
from typing import Any, NamedTuple

import numpy as np

from ..common.errors import DiskFullError, StorageError
from ..common.folders import cache_folder
from ..storage import disk
from ..tensors.dtypes import Array

ELSEWHERE = "Set XDG_CACHE_HOME to a folder"
_STALE_SECONDS = 7 * 24 * 3600


def cache_root() -> Path:
    """The system's temporary folder stands in for a cache that is missing or read-only."""
    root = cache_folder() / "calibration"
    if root.is_absolute() and os.access(_existing(root), os.W_OK) and _existing(root).is_dir():
        return root
    return Path(tempfile.gettempdir())


def require_room(size: int) -> None:
    root = cache_root()
    if size > (free := disk_usage(_existing(root)).free):
        raise DiskFullError(
            f"GPTQ keeps {size / 1e9:,.1f} GB of codes in {root} until they are exported, and {free / 1e9:,.1f} GB "
            f"are free. {ELSEWHERE} with room, or use --rounding search."
        )


def _existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))


@contextmanager
def writing_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Calibration cannot use {cache_root()}: {error.strerror or error}. {ELSEWHERE} with room."
        ) from None


class Saved(NamedTuple):
    header: Any
    """Anything that JSON holds."""
    arrays: Mapping[str, Array]


class Folder:
    """One that outlasts the process under its `key`. Without a key, or while another job has it, a temporary one."""

    def __init__(self, key: str | None) -> None:
        self.unlock: Callable[[], object] = lambda: None
        root = cache_root()
        with writing_cache():
            root.mkdir(0o700, parents=True, exist_ok=True)
            is_own = root != Path(tempfile.gettempdir())
            if is_own:
                _remove_stale(root)
            if not (key and is_own and self._lock(root / key)):
                self.path = Path(tempfile.mkdtemp(prefix="weightcast-", dir=root))
                weakref.finalize(self, rmtree, self.path, ignore_errors=True)

    def _lock(self, path: Path) -> bool:
        self.path = path
        path.mkdir(exist_ok=True)
        os.utime(path)
        descriptor = os.open(path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        self.unlock = weakref.finalize(self, os.close, descriptor)
        return disk.try_lock(descriptor)

    def save(self, name: str, saved: Saved) -> None:
        header = np.array(json.dumps([saved.header, sorted(saved.arrays)]))
        arrays: dict[str, Any] = {"header": header, **saved.arrays}
        with writing_cache():
            np.savez(self.path / f"{name}.npz", **arrays)

    def load(self, name: str) -> Saved | None:
        """None if it is missing or damaged, which only means that the work is done again."""
        with suppress(Exception):  # zipfile and numpy raise a dozen kinds for a damaged file.
            return _read(self.path / f"{name}.npz")
        return None

    def remove(self, *patterns: str) -> None:
        for file in [file for pattern in patterns for file in self.path.glob(pattern)]:
            with suppress(OSError):
                file.unlink()


def _read(file: Path) -> Saved | None:
    with zipfile.ZipFile(file) as archive:
        if archive.testzip():  # numpy stops before a member's checksum if a damaged shape is too small.
            return None
    with np.load(file) as stored:
        arrays = dict(stored)
    header, names = json.loads(arrays.pop("header").item())
    return Saved(header, arrays) if sorted(arrays) == names else None


def _remove_stale(root: Path) -> None:
    """An unfinished job leaves as many codes as it has rounded, which must not stay for ever."""
    for entry in root.iterdir():
        with suppress(OSError):
            if time.time() - entry.stat().st_mtime < _STALE_SECONDS:
                continue
            if entry.is_dir():
                rmtree(entry)
            else:
                entry.unlink()
