"""How far a calibration has come, kept in the user's cache so that a later run need not repeat it."""

from __future__ import annotations

import json
import os
import shutil
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..tensors.dtypes import Array

_STALE_SECONDS = 7 * 24 * 3600
"""An unfinished calibration is as large as its sample's hidden states, and is not left there for ever."""
_ABANDONED_SECONDS = 600
"""A file that is being written changes more often than this."""


class Reached(NamedTuple):
    layers: int
    ranges: dict[str, float]
    arrays: dict[str, Array]
    """All that the next layer needs. Empty after the last."""


class Checkpoints:
    """A cache that is missing, damaged or read-only only means that the work is done again."""

    def __init__(self, key: str | None) -> None:
        root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._file = Path(root, "weightcast", "calibration", f"{key}.npz") if key and os.path.isabs(root) else None

    def load(self) -> Reached | None:
        if self._file is None:
            return None
        with suppress(Exception):  # zipfile and numpy raise a dozen kinds for a damaged file.
            return _read(self._file)
        return None

    def save(self, reached: Reached) -> None:
        if self._file is None:
            return
        partial = self._file.with_suffix(".partial")  # The next run writes over what a kill leaves.
        header = np.array(json.dumps([reached.layers, reached.ranges, sorted(reached.arrays)]))
        arrays: dict[str, Any] = {"reached": header, **reached.arrays}
        with suppress(OSError):
            self._file.parent.mkdir(0o700, parents=True, exist_ok=True)
            _remove_leftovers(self._file.parent)
            try:
                with partial.open("wb") as file:
                    np.savez(file, **arrays)
                partial.replace(self._file)
            finally:
                partial.unlink(missing_ok=True)


def _read(file: Path) -> Reached | None:
    with zipfile.ZipFile(file) as archive:
        if archive.testzip():  # numpy stops before a member's checksum if a damaged shape is too small.
            return None
    with np.load(file) as stored:
        arrays = dict(stored)
    layers, ranges, names = json.loads(arrays.pop("reached").item())
    return Reached(layers, ranges, arrays) if sorted(arrays) == names else None


def _remove_leftovers(folder: Path) -> None:
    for entry in folder.iterdir():
        most_seconds = _STALE_SECONDS if entry.suffix == ".npz" else _ABANDONED_SECONDS
        with suppress(OSError):
            if entry.is_dir():
                shutil.rmtree(entry)
            elif time.time() - entry.stat().st_mtime > most_seconds:
                entry.unlink()
