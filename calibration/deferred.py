"""A matrix that GPTQ is to round. The plan holds it lazily, and reads its codes from a file once they are chosen."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from ..common.errors import WeightcastError
from ..quantization.algorithms.search import encoder_for, search
from ..quantization.checksum import rows_checksum
from ..quantization.grid import Grid
from ..quantization.policy import Linear
from ..quantization.quantized_tensor import QuantizedTensor, read_rows
from ..quantization.statistics import Statistics
from ..storage import disk
from ..storage.local import LocalFile
from ..tensors.dtypes import U8, Array, DType
from ..tensors.reading import Request
from ..tensors.stored import Stored
from ..tensors.tensor import Tensor
from .cache import writing_cache

_CHECKSUM_BYTES = 4


class Deferred:
    """The file has each field in turn. The checksum of the values comes last, and shows that the file is whole."""

    def __init__(self, key: str, linear: Linear, grid: Grid, statistics: Statistics) -> None:
        self.key = key
        self.linear = linear
        self._statistics = Statistics(statistics.shared_peak)
        self.encoder = encoder_for(linear.weight, grid, self._statistics)
        self.path = Path()
        self.checksum: int | None = None
        """None until the file is known to be whole."""
        self._file: LocalFile | None = None
        self._offsets: dict[str, int] = {}
        self.size = 0
        for name, dtype, columns in self.encoder.fields:
            self._offsets[name] = self.size
            self.size += linear.weight.rows * columns * dtype.itemsize

    def tensor(self) -> QuantizedTensor:
        return self.encoder.tensor(lambda name, dtype, columns: DeferredField(self, name, dtype, columns))

    def stored(self, field: DeferredField) -> Stored:
        assert self._file
        return Stored(self._file, self._offsets[field.name], field.shape, field.dtype, self.linear.name)

    def searched(self, rows: range) -> dict[str, Array]:
        """The fields that some rows get without data."""
        found = search(self.linear.weight, self.encoder.grid, self._statistics)
        return {name: read_rows(attrgetter(name)(found), rows, dtype) for name, dtype, _ in self.encoder.fields}

    def write(self, top: int, fields: Mapping[str, Array]) -> None:
        """The fields of the rows from `top` on."""
        with writing_cache(), disk.opened(self.path, os.O_WRONLY | os.O_CREAT) as descriptor:
            for name, values in fields.items():
                data = np.ascontiguousarray(values).view(U8)
                disk.write_at(descriptor, data.reshape(-1).data, self._offsets[name] + top * data.shape[1])

    def seal(self) -> None:
        """Once all rows are written."""
        self._file = LocalFile(self.path)
        checksum = self._checksum_of_values().to_bytes(_CHECKSUM_BYTES, "little")
        with writing_cache(), disk.opened(self.path, os.O_WRONLY) as descriptor:
            disk.write_at(descriptor, checksum, self.size)

    def open(self, trusts: bool) -> None:
        """Take up the file if it is whole. One that an earlier run left is read through."""
        with suppress(WeightcastError):
            self._file = LocalFile(self.path)
            if self._file.size == self.size + _CHECKSUM_BYTES:
                stated = int.from_bytes(self._file.read(self.size, _CHECKSUM_BYTES), "little")
                if trusts or stated == self._checksum_of_values():
                    self.checksum = stated

    def _checksum_of_values(self) -> int:
        order = self.linear.column_order
        canonical = slice(None) if order is None else np.argsort(order)
        return sum(rows_checksum(block[:, canonical]) for _, block in self.tensor().blocks()) % 2**32


class DeferredField(Tensor):
    def __init__(self, deferred: Deferred, name: str, dtype: DType, columns: int) -> None:
        weight = deferred.linear.weight
        super().__init__((*weight.shape[:-1], columns), dtype, (weight,))
        self.deferred, self.name = deferred, name

    def route(self, row: int, column: int, out: Array) -> Iterable[Request]:
        return [Request(self.deferred.stored(self), row, column, out)]

    def __reduce__(self) -> tuple[Any, ...]:
        """Other machines get the place in the file alone."""
        stored = self.deferred.stored(self)
        return Stored, (stored.source, stored.offset, stored.shape, stored.dtype, stored.name)
