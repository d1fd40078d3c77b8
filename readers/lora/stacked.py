"""peft's `target_parameters`: one pair of factors for all the experts of a stacked parameter."""

from __future__ import annotations

import functools

import numpy as np

from ...tensors.compose import stack
from ...tensors.dtypes import Array
from ...tensors.tensor import Tensor
from .update import LowRank, expect_shape


def merged_stack(weights: Tensor, a: Tensor, b: Tensor, scale: float, transposed: bool) -> Tensor:
    """A is [experts * rank, in], expert after expert. B is [out, rank * experts], and its experts take turns."""
    if len(weights.shape) == 2:
        return merged_stack(weights.reshape(1, *weights.shape), a, b, scale, transposed).reshape(*weights.shape)
    experts = weights.shape[0]
    rank = a.rows // experts
    expect_shape(a, (experts * rank, a.columns))
    expect_shape(b, (b.rows, experts * rank))
    merged = []
    for expert in range(experts):
        update = LowRank(a[expert * rank : (expert + 1) * rank], _ExpertColumns(b, expert, experts), scale)
        merged.append(update.merged(weights[expert], transposed))
    return stack(merged)


class _ExpertColumns(Tensor):
    def __init__(self, b: Tensor, expert: int, experts: int) -> None:
        super().__init__((b.rows, b.columns // experts), b.dtype, [b])
        self.b, self.expert, self.experts = b, expert, experts

    def produce(self, row: int, column: int, out: Array) -> None:
        own = _by_expert(self.b, self.experts)[self.expert]
        out[...] = own[row : row + out.shape[0], column : column + out.shape[1]]


@functools.lru_cache(maxsize=4)
def _by_expert(b: Tensor, experts: int) -> Array:
    """Every expert has values in every row of B. Those of the layers being written are kept, to read them only once."""
    by_expert = np.empty((experts, b.rows, b.columns // experts), b.dtype)
    for row, block in b.blocks(b.dtype):
        by_expert[:, row : row + len(block)] = block.reshape(len(block), -1, experts).transpose(2, 0, 1)
    return by_expert
