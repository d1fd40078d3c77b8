"""The stacked experts of each rank."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...tensors.dtypes import Array
from ...tensors.reading import Request
from ...tensors.tensor import Tensor
from .mapping import Mapping


def expert_shards(experts: Sequence[Sequence[Tensor]], axis: int, mapping: Mapping) -> list[Tensor]:
    """For each rank, [expert, rows, columns]: its slice along `axis` of each of an expert's matrices, end to end.

    Neighbouring ranks hold the same slice of different groups of experts.
    """
    held = len(experts) // mapping.moe_ep
    groups = [[each for expert in experts[at : at + held] for each in expert] for at in range(0, len(experts), held)]
    return [_Slices(group, held, axis, part, mapping.moe_tp) for part in range(mapping.moe_tp) for group in groups]


class _Slices(Tensor):
    """The same slice of many matrices. A view of each would take seconds and 100 MB for Qwen3-MoE on 8 ranks."""

    def __init__(self, matrices: Sequence[Tensor], experts: int, axis: int, part: int, parts: int) -> None:
        first = matrices[0]
        self.height, width = (first.rows, first.columns // parts) if axis else (first.rows // parts, first.columns)
        self.top, self.left = (0, part * width) if axis else (part * self.height, 0)
        self.matrices = matrices
        super().__init__((experts, len(matrices) // experts * self.height, width), first.dtype, matrices)

    def route(self, row: int, column: int, out: Array) -> Iterable[Request]:
        while len(out):
            index, skipped = divmod(row, self.height)
            count = self.height - skipped
            yield Request(self.matrices[index], self.top + skipped, self.left + column, out[:count])
            row, out = row + count, out[count:]
