"""What an adapter does to one module, whether it comes from a file or from a model in memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...canonical.parts.tensor_spec import Shape
from ...common.errors import InputError
from ...tensors.compose import concat, full, stack
from ...tensors.dtypes import F32, Array
from ...tensors.lowrank import ColumnsRescaled, LowRankSum, Replacement, RowsRescaled
from ...tensors.tensor import Tensor

ADDED_TOKENS = (
    "If training added tokens, the adapter must hold the embedding and the lm_head at their new size: train with those "
    "that LoRA does not target in modules_to_save, and save with save_embedding_layers=True."
)


@dataclass(frozen=True)
class LowRank:
    """A is [rank, in] and B is [out, rank]. An embedding's inputs are its rows."""

    a: Tensor
    b: Tensor
    scale: float
    embedding: bool = False
    magnitude: Tensor | None = None
    """DoRA's length for each output."""
    bias: Tensor | None = None

    def merged(self, weight: Tensor, transposed: bool = False) -> Tensor:
        """The new value of an embedding, or of a matrix that is [out, in] unless it is `transposed`."""
        if transposed:
            return self.merged(weight.T).T
        if len(weight.shape) > 2:  # A convolution is a matrix of its kernels.
            flat = replace(self, a=_flattened(self.a), b=_flattened(self.b))
            return flat.merged(_flattened(weight)).reshape(*weight.shape)
        inputs, outputs = (weight.rows, weight.columns) if self.embedding else (weight.columns, weight.rows)
        expect_shape(self.a, (self.a.rows, inputs))
        expect_shape(self.b, (outputs, self.a.rows))
        left, right = (self.a.T, self.b.T) if self.embedding else (self.b, self.a)
        total = LowRankSum(weight, left, right, self.scale)
        if self.magnitude is None:
            return total
        lengths = self.magnitude.reshape(self.magnitude.size)  # Early versions of peft saved it as a matrix.
        expect_shape(lengths, (outputs,))
        return ColumnsRescaled(total, lengths) if self.embedding else RowsRescaled(total, lengths)

    def merged_bias(self, bias: Tensor) -> Tensor:
        if self.bias is None:
            return bias
        expect_shape(self.bias, bias.shape)
        return LowRankSum(bias, self.bias, full((1, 1), 1, F32), self.scale)


def _flattened(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[0], tensor.size // tensor.shape[0])


def with_rows(table: Tensor, ids: Sequence[int], rows: Tensor) -> Tensor:
    """`table` with the rows of some token ids replaced. Ids that continue it lengthen it."""
    expect_shape(rows, (len(ids), table.columns))
    runs, end = [], 0
    for token, index in sorted((token, index) for index, token in enumerate(ids)):
        if not end <= token <= max(end, table.rows):
            raise InputError(
                f"{rows.label} has a row for token {token}, which is listed twice or lies outside the {table.rows} "
                f"rows of the base. {ADDED_TOKENS}"
            )
        runs += [table[end:token], rows[index : index + 1]]
        end = token + 1
    return Replacement(table, concat([run for run in (*runs, table[end:]) if run.rows]))


def expect_shape(tensor: Tensor, shape: Shape) -> None:
    if tensor.shape != shape:
        raise InputError(
            f"{tensor.label} has shape {list(tensor.shape)}, but this base calls for {list(shape)}. "
            f"Use the base model that the adapter was trained on. {ADDED_TOKENS}"
        )


def merged_stack(weights: Tensor, a: Tensor, b: Tensor, scale: float, transposed: bool) -> Tensor:
    """peft's `target_parameters`: one pair of factors for all the experts of a stacked parameter.

    A is [experts * rank, in], expert after expert. B is [out, rank * experts], and its experts take turns.
    """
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
