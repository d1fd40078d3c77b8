"""What the graph derives from its inputs once for all layers: masks, and rope's tables and their rows."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...canonical.config import Config
from ...canonical.parts.attention import Attention
from ...canonical.parts.rope import DynamicScaling, LongRopeScaling, Rope
from ...runtime_formats.onnx import Graph
from ...tensors.compose import concat
from ...tensors.dtypes import F32, Array, DType
from ...tensors.tensor import Tensor
from .builder import Builder


def ropes(config: Config) -> list[Rope]:
    return list(dict.fromkeys(rope for layer in config.layers for rope in layer.find_all(Rope)))


def usable_context(config: Config) -> int:
    """Dynamic scaling needs other tables for every length past the original context, so the graph stops there."""
    scalings = (rope.scaling for rope in ropes(config))
    return min([config.context, *(each.original_context for each in scalings if isinstance(each, DynamicScaling))])


def switch_length(rope: Rope, context: int) -> int | None:
    """The longest sequence that LongRoPE turns by its short factors, if the context allows a longer one."""
    scaling = rope.scaling
    if isinstance(scaling, LongRopeScaling) and scaling.original_context < context:
        return scaling.original_context
    return None


def cached_context(config: Config) -> int:
    """The longest sequence that can grow token by token on one cache. LongRoPE's switch changes all earlier keys."""
    context = usable_context(config)
    return min((switch_length(rope, context) or context for rope in ropes(config)), default=context)


class _Table(Tensor):
    """The cosine or sine for each position and pair of channels, in a sequence of `length` tokens."""

    def __init__(self, rope: Rope, length: int, turn: Callable[[Array], Array]) -> None:
        super().__init__((length, rope.dims // 2), F32, label="The rope table")
        self.frequencies, self.magnitude, self.turn = rope.frequencies(length), rope.magnitude, turn

    def produce(self, row: int, column: int, out: Array) -> None:
        angles = np.outer(np.arange(row, row + len(out)), self.frequencies[column : column + out.shape[1]])
        out[...] = self.magnitude * self.turn(angles)


def rope_inputs(graph: Graph, name: str, rope: Rope, positions: str, context: int, dtype: DType) -> list[str]:
    """RotaryEmbedding's cosines, sines and rows. LongRoPE's long tables follow its short ones."""
    switch = switch_length(rope, context)
    lengths = [switch, context] if switch else [context]
    tables = [
        graph.weight(f"{name}.{turn.__name__}", concat([_Table(rope, size, turn) for size in lengths]).astype(dtype))
        for turn in (np.cos, np.sin)
    ]
    if switch:
        is_long = graph.op("GreaterOrEqual", graph.op("ReduceMax", positions, keepdims=0), graph.constant(switch))
        positions = graph.op("Add", positions, graph.op("Where", is_long, graph.constant(switch), graph.constant(0)))
    return [*tables, positions]


def masks(graph: Graph, windows: list[int | None]) -> dict[int | None, str]:
    """For each window, which keys each query sees: [batch, 1, sequence, total].

    Attention's own `is_causal` is wrong under left padding. Padding sees itself, since a row without any key is NaN in
    some runtimes, and a window counts only real tokens, since padding may also lie between a prompt and its reply.
    """
    op, constant = graph.op, graph.constant
    total = op("Squeeze", op("Shape", "attention_mask", start=1))
    first_new = _first_new(graph)
    behind = _distances(graph, first_new, op("Unsqueeze", op("Range", constant(0), total, constant(1)), constant([0])))
    is_real = op("Unsqueeze", op("Cast", "attention_mask", to=np.dtype(bool)), constant([1, 2]))
    causal = op("Or", op("And", op("Greater", behind, constant(0)), is_real), op("Equal", behind, constant(0)))
    result: dict[int | None, str] = {None: causal}
    if sizes := sorted({size for size in windows if size}):
        tokens_behind = _distances(graph, first_new, op("CumSum", "attention_mask", constant(1)))
        result |= {size: op("And", causal, op("Less", tokens_behind, constant(size))) for size in sizes}
    return result


def with_alibi(builder: Builder, attention: Attention, mask: str) -> str:
    """For ALiBi a mask of numbers, which is added to the scores: [batch, heads, sequence, total]."""
    if attention.alibi is None:
        return mask
    graph, op = builder.graph, builder.op
    slopes = attention.alibi.slopes(attention.heads, attention.score_scale)
    behind = _distances(graph, _first_new(graph), op("CumSum", "attention_mask", graph.constant(1)))
    by_head = builder.reshape(graph.constant((-slopes).tolist(), F32), [-1, 1, 1])
    bias = op("Cast", op("Mul", op("Cast", behind, to=F32), by_head), to=builder.dtype)
    return op("Where", mask, bias, builder.number(-np.inf))


def _first_new(graph: Graph) -> str:
    """The place of the first new token, counted from the end."""
    return graph.op("Neg", graph.op("Shape", "input_ids", start=1))


def _distances(graph: Graph, first_new: str, along: str) -> str:
    """Each query's entry of a [batch, total] matrix, less each key's."""
    op, constant = graph.op, graph.constant
    new = op("Slice", along, first_new, constant([np.iinfo(np.int64).max]), constant([1]))
    return op("Sub", op("Unsqueeze", new, constant([1, 3])), op("Unsqueeze", along, constant([1, 2])))
