"""Keeps the scales that a search found, for the layouts that store them apart from the codes.

Such a file reads each row twice, far apart and in either order. Given its scales, a row's codes take one trial
instead of a whole search. The scales wait in a nameless file in the cache folder, as they would outgrow constant
memory. Where that cannot be written, the row is searched again, with the same result.
"""

from __future__ import annotations

import tempfile
import threading
import weakref
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np

from ...common.folders import cache_folder
from ...tensors.dtypes import U8, Array, DType

_LOCKS = [threading.Lock() for _ in range(251)]


class _File:
    """All matrices share one, which lasts as long as any of them."""

    def __init__(self) -> None:
        self.size = 0
        self.stream: BinaryIO | None = None
        with suppress(OSError):
            cache_folder().mkdir(parents=True, exist_ok=True)
            self.stream = tempfile.TemporaryFile(buffering=0, dir=cache_folder())  # noqa: SIM115
            weakref.finalize(self, self.stream.close)


_files: weakref.WeakSet[_File] = weakref.WeakSet()
_file_lock = threading.Lock()


class FoundScales:
    """Those of one matrix. A row's record is its scales, and then a byte that says that they are there."""

    __slots__ = ("_count", "_dtype", "_file", "_rows", "_start")

    def __init__(self, rows: int, count: int, dtype: DType) -> None:
        self._rows = rows
        self._count = count
        self._dtype = dtype
        self._file: _File | None = None
        self._start = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return FoundScales, (self._rows, self._count, self._dtype)

    def lock(self, run: int) -> threading.Lock:
        """Held while a run of rows is searched, so that a thread which wants the same rows waits for the result."""
        return _LOCKS[(id(self) + run) % len(_LOCKS)]

    def get(self, rows: range) -> Array | None:
        records = np.zeros((len(rows), self._record_bytes), U8)
        with _file_lock, suppress(OSError):
            if stream := self._at(rows.start):
                stream.readinto(records)  # type: ignore[attr-defined]
        return records[:, :-1].copy().view(self._dtype) if records[:, -1].all() else None

    def put(self, rows: range, scales: Array) -> None:
        records = np.ones((len(rows), self._record_bytes), U8)
        records[:, :-1] = scales.view(U8)
        with _file_lock, suppress(OSError):
            if stream := self._at(rows.start):
                stream.write(records.data)

    @property
    def _record_bytes(self) -> int:
        return self._count * self._dtype.itemsize + 1

    def _at(self, row: int) -> BinaryIO | None:
        if self._file is None:
            self._file = next(iter(_files), None) or _File()
            _files.add(self._file)
            self._start = self._file.size
            self._file.size += self._rows * self._record_bytes
        if self._file.stream:
            self._file.stream.seek(self._start + row * self._record_bytes)
        return self._file.stream
