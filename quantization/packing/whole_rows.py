"""The base of the packings that interleave codes and scales, and so are made from whole rows."""

from __future__ import annotations

from operator import attrgetter

import numpy as np

from ...common.arithmetic import ceil_div
from ...tensors.dtypes import U8, Array
from ...tensors.scratch import scratch
from ...tensors.tensor import Tensor
from ..algorithms.strips import found_rows, strip_rows
from ..quantized_tensor import QuantizedTensor, read_rows


class Packed(Tensor):
    """The bytes of a quantised matrix, or of a stack of them. Each of its rows holds `unit` rows of one matrix."""

    def __init__(self, quantized: QuantizedTensor, row_bytes: int, unit: int = 1) -> None:
        *stacked, height, _ = quantized.shape
        super().__init__((*stacked, ceil_div(height, unit), row_bytes), U8, [quantized])
        self.quantized, self.unit = quantized, unit

    def pack(self, rows: range, out: Array) -> None:
        """Fill `out` from those rows of the quantised tensor."""
        raise NotImplementedError

    def field(self, name: str, rows: range) -> Array:
        tensor: Tensor = attrgetter(name)(self.quantized)
        found = found_rows(tensor, rows)
        return read_rows(tensor, rows, tensor.dtype) if found is None else np.ascontiguousarray(found, tensor.dtype)

    def produce(self, row: int, column: int, out: Array) -> None:
        if out.shape[1] < self.columns:
            with scratch((len(out), self.columns), U8) as whole_rows:
                self.produce(row, 0, whole_rows)
                out[...] = whole_rows[:, column : column + out.shape[1]]
            return
        height, step = self.quantized.shape[-2], strip_rows(self.quantized) // self.unit or 1
        while len(out):  # A strip at a time, so that a lazy algorithm finds all its fields at once.
            matrix, top = divmod(row, self.shape[-2])
            count = min(len(out), step, self.shape[-2] - top)
            rows = range(matrix * height, (matrix + 1) * height)[top * self.unit : (top + count) * self.unit]
            self.pack(rows, out[:count])
            row, out = row + count, out[count:]
