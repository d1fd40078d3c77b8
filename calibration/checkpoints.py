"""How far a calibration has come, kept in the user's cache so that a later run need not repeat it."""

from __future__ import annotations

import json
import os
import tempfile
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..tensors.dtypes import Array

_STALE_SECONDS = 7 * 24 * 3600
"""An unfinished calibration is as large as its sample's hidden states, and is not left there for ever."""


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
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(self._file) as stored:
            arrays = dict(stored)
            layers, ranges = json.loads(arrays.pop("reached").item())
            return Reached(layers, ranges, arrays)
        return None

    def save(self, reached: Reached) -> None:
        if self._file is None:
            return
        with suppress(OSError):
            self._file.parent.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._file.parent) as folder:
                partial = Path(folder, self._file.name)
                header = np.array(json.dumps([reached.layers, reached.ranges]))
                arrays: dict[str, Any] = {"reached": header, **reached.arrays}
                np.savez(partial, **arrays)
                partial.replace(self._file)
            if not reached.arrays:
                self._remove_stale(self._file.parent)

    def _remove_stale(self, folder: Path) -> None:
        for file in folder.rglob("*.npz"):
            if file.stat().st_mtime < time.time() - _STALE_SECONDS:
                file.unlink()
