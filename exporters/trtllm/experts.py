"""The stacked experts of each rank."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...tensors.compose import concat
from ...tensors.dtypes import Array
from ...tensors.reading import Request
from ...tensors.tensor import Tensor
from .mapping import Mapping


def expert_shards(matrices: Sequence[Tensor], experts: int, axis: int, mapping: Mapping) -> list[Tensor]:
    """For each rank, [expert, rows, columns]: its slice along `axis` of each of an expert's matrices, end to end.

    `matrices` has those of one expert after the other.
    Neighbouring ranks hold the same slice of different groups of experts.
    """
    held, length = experts // mapping.moe_ep, len(matrices) // mapping.moe_ep
    stacks = [concat(matrices[at : at + length]) for at in range(0, len(matrices), length)]
    parts, height = mapping.moe_tp, matrices[0].rows
    return [_Slices(stack, held, height, axis, part, parts) for part in range(parts) for stack in stacks]


class _Slices(Tensor):
    """The same slice of many matrices. A view of each would take seconds and 100 MB for Qwen3-MoE on 8 ranks."""

    def __init__(self, stack: Tensor, experts: int, matrix_rows: int, axis: int, part: int, parts: int) -> None:
        """`stack` has the matrices end to end."""
        self.height, width = (matrix_rows, stack.columns // parts) if axis else (matrix_rows // parts, stack.columns)
        self.top, self.left = (0, part * width) if axis else (part * self.height, 0)
        self.stack, self.matrix_rows = stack, matrix_rows
        super().__init__((experts, stack.rows // matrix_rows // experts * self.height, width), stack.dtype, [stack])

    def route(self, row: int, column: int, out: Array) -> Iterable[Request]:
        while len(out):
            index, skipped = divmod(row, self.height)
            count = self.height - skipped
            yield Request(self.stack, index * self.matrix_rows + self.top + skipped, self.left + column, out[:count])
            row, out = row + count, out[count:]
