"""The numbers that an ONNX graph holds, against the config that it is said to compute.

Running the graph shows most faults, but not those at far positions, nor any in a model too large to run.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ....canonical.config import Config
from ....canonical.parts.attention import Attention
from ....canonical.parts.latent_attention import LatentAttention
from ....canonical.parts.layer import Layer
from ....canonical.parts.norm import Norm
from ....canonical.parts.rope import DynamicScaling, LongRopeScaling, Rope
from ....runtime_formats.onnx import Node, OnnxContents
from ....tensors.tensor import Tensor


def usable_context(config: Config) -> int:
    """A fixed table of angles cannot follow dynamic scaling, so it ends where that would start."""
    return min([config.context, *(scaling.original_context for scaling in config.find_all(DynamicScaling))])


def attention_in_graph(layer: Layer) -> Attention:
    """To the Attention operator, latent attention is plain attention with a kv head for each head."""
    if latent := layer.find(LatentAttention):
        return Attention(latent.heads, latent.heads, latent.head_dim, latent.rope, scale=latent.score_scale)
    return layer.attention


class GraphCheck:
    def __init__(self, graph: OnnxContents, config: Config) -> None:
        self.graph, self.config = graph, config
        self.makers = {name: node for node in graph.nodes for name in node.outputs}
        self.tables: set[tuple[str, str, Rope]] = set()

    def faults(self) -> Iterator[str]:
        used = {name for node in self.graph.nodes for name in node.inputs}
        yield from (f"no node reads {name}" for name in self.graph.weights if name not in used)
        epsilons = {norm.eps for norm in self.config.find_all(Norm)}
        for node in (node for node in self.graph.nodes if node.kind.endswith("Normalization")):
            stated = node.attributes.get("epsilon", 0)
            yield from _differing(node, {"epsilon": min(epsilons, key=lambda each: abs(each - stated))})
        for index, layer in enumerate(self.config.layers):
            yield from self._attention(self.makers[f"present.{index}.key"], attention_in_graph(layer))
        for cos, sin, rope in self.tables:
            for name, turn in ((cos, np.cos), (sin, np.sin)):
                if not _holds_table(self.graph.weights[name], rope, usable_context(self.config), turn):
                    yield f"{name} is not the table of the config's rope"

    def _attention(self, node: Node, attention: Attention) -> Iterator[str]:
        heads = {"q_num_heads": attention.heads, "kv_num_heads": attention.kv_heads}
        yield from _differing(node, {**heads, "scale": attention.score_scale, "softcap": attention.soft_cap or 0})
        window, wanted = (min(size or math.inf, self.config.context) for size in (self._window(node), attention.window))
        if window != wanted:
            yield f"{node.outputs[0]} sees {window} tokens, not {wanted}"
        wanted_slopes = attention.alibi.slopes(attention.heads, attention.score_scale) if attention.alibi else [0.0]
        if not np.allclose(self._slopes(node), wanted_slopes, rtol=1e-6, atol=0):
            yield f"{node.outputs[0]} does not have the config's ALiBi slopes"
        if attention.rope:
            for rotation in (self.makers[name] for name in node.inputs[:2]):
                yield from _differing(rotation, {"rotary_embedding_dim": attention.rope.dims, "interleaved": 0})
                self.tables.add((rotation.inputs[1], rotation.inputs[2], attention.rope))

    def _slopes(self, attention: Node) -> Any:
        """ALiBi's mask is Where(seen, Cast(Mul(distances, Reshape(-slopes))), -inf)."""
        node = self.makers[attention.inputs[3]]
        if node.kind != "Where":
            return [0.0]
        for position in (1, 0, 1):
            node = self.makers[node.inputs[position]]
        return -self.graph.constants[node.inputs[0]].numpy()

    def _window(self, attention: Node) -> int | None:
        """A window narrows the mask by a comparison with its size."""
        mask = self.makers[attention.inputs[3]]
        mask = self.makers[mask.inputs[0]] if mask.kind == "Where" else mask
        if mask.kind != "And":
            return None
        return int(self.graph.constants[self.makers[mask.inputs[1]].inputs[1]].numpy())


def _differing(node: Node, wanted: Mapping[str, float]) -> Iterator[str]:
    for key, value in wanted.items():
        if not math.isclose(stated := node.attributes.get(key, 0), value, rel_tol=1e-6):
            yield f"the {key} of {node.outputs[0]} is {stated:g}, not {value:g}"


def _holds_table(table: Tensor, rope: Rope, context: int, turn: Any) -> bool:
    """LongRoPE has the rows for short sequences first, then those for long ones."""
    short = rope.scaling.original_context if isinstance(rope.scaling, LongRopeScaling) else context
    parts = [(0, short), (short, context)] if short < context else [(0, context)]
    if table.shape != (sum(length for _, length in parts), rope.dims // 2):
        return False
    step = rope.magnitude * np.finfo(table.dtype).eps
    for start, length in parts:
        for row, block in table[start : start + length].blocks():
            angles = np.outer(np.arange(row, row + len(block)), rope.frequencies(length))
            if np.abs(block - rope.magnitude * turn(angles)).max() > step:
                return False
    return True
