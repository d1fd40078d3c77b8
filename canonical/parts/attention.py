"""Multi-head attention, with grouped queries (GQA) where there are fewer kv heads than heads."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from .base import Feature, Op
from .indexers import BlockIndexer, PooledIndexer
from .norm import Norm
from .positions import Alibi, QueryTemperature
from .rope import Rope
from .tensor_spec import RotaryRows, TensorSpec, tensor, weight_and_bias


@dataclass(frozen=True)
class Attention(Op):
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Norm | None = None
    """On q and k, before rope unless `qk_norm_after_rope`."""
    qk_norm_span: Literal["head", "each-head", "all"] = "head"
    """That norm takes each head alone, with one gain for all or with a gain for each, or all heads as one vector."""
    scale: float | None = None
    """Multiplies the scores. None is head_dim ** -0.5."""
    window: int | None = None
    """Query q sees the keys k with q - window < k <= q."""
    soft_cap: float | None = None
    """Scores become cap * tanh(score / cap)."""
    qkv_clip: float | None = None
    """Clamps q, k and v as they leave their projections."""
    alibi: Alibi | None = None
    chunk: int | None = None
    """Query q sees the keys k <= q with k // chunk == q // chunk."""
    temperature: QueryTemperature | None = None
    sinks: bool = False
    """Whether each head has a learned score that takes part in the softmax, and belongs to no value."""
    gated: bool = False
    """Whether sigmoid(gate(x)) multiplies the heads' results, before the output projection."""
    v_norm: Norm | None = None
    """On each head of v alone."""
    v_from_k: bool = False
    """Whether k's projection gives v too, before any norm or rope."""
    kv_layer: int | None = None
    """An earlier layer whose finished keys and values it reads. It then has no tensors for k or v."""
    value_dim: int | None = None
    """The size of v's heads, where it is not `head_dim`."""
    value_scale: float = 1.0
    """Multiplies v."""
    head_gate: bool = False
    """Whether sigmoid(head_gate(x)), one number for each head, multiplies its result."""
    indexer: BlockIndexer | PooledIndexer | None = None
    """With it, a query sees only the blocks of keys that it picks."""
    qk_norm_after_rope: bool = False

    NAME = "attn"
    GROUP = "attention"
    MIXES_TOKENS = True
    NEEDS_FEATURE = False
    POSITIVE = ("heads", "kv_heads", "head_dim", "scale", "window", "soft_cap", "chunk", "value_dim", "value_scale")
    FEATURES = (
        Feature("partial-rotary", "rope on part of each head", "rope", when=lambda a: a.has_partial_rope),
        Feature("no-rope", "attention without rope", "rope", when=lambda a: a.rope is None),
        Feature("qkv-bias", "biases on q, k and v", "qkv_bias"),
        Feature("output-bias", "a bias on the attention output", "out_bias"),
        Feature("qk-norm", "norms on q and k", "qk_norm"),
        Feature("qk-norm-across-heads", "q and k norms across all heads", "qk_norm_span", "all"),
        Feature("attention-scale", "its own attention scale", "scale", when=lambda a: a.has_own_scale),
        Feature("sliding-window", "a sliding window", "window", droppable=True),
        Feature("attention-soft-cap", "a soft cap on attention scores", "soft_cap", droppable=True),
        Feature("qkv-clip", "a clamp on q, k and v", "qkv_clip"),
        Feature("qk-norm-for-each-head", "q and k norms with a gain for each head", "qk_norm_span", "each-head"),
        Feature("qk-norm-after-rope", "q and k norms after rope", "qk_norm_after_rope"),
        Feature("alibi", "ALiBi", "alibi"),
        Feature("chunked-attention", "attention within chunks", "chunk"),
        Feature("query-temperature", "queries that grow with their position", "temperature"),
        Feature("attention-sinks", "attention sinks", "sinks"),
        Feature("attention-gate", "a gate on the attention output", "gated"),
        Feature("v-norm", "a norm on v", "v_norm"),
        Feature("v-from-k", "one projection for k and v", "v_from_k"),
        Feature("shared-kv", "layers that read the keys and values of another", "kv_layer"),
        Feature("value-head-size", "values of another size than keys", "value_dim"),
        Feature("value-scale", "a scale on v", "value_scale"),
        Feature("attention-head-gate", "a gate on each attention head", "head_gate"),
        Feature("block-sparse-attention", "an indexer that picks the blocks of keys to attend to", "indexer"),
    )

    @property
    def score_scale(self) -> float:
        return self.head_dim**-0.5 if self.scale is None else self.scale

    @property
    def value_head_dim(self) -> int:
        return self.value_dim or self.head_dim

    @property
    def has_own_scale(self) -> bool:
        return not math.isclose(self.score_scale, self.head_dim**-0.5)

    @property
    def has_partial_rope(self) -> bool:
        return self.rope is not None and self.rope.dims < self.head_dim

    def in_effect(self, context: int) -> Attention:
        """One spelling for each meaning: the scale stated, and no window if it holds the whole context."""
        window = self.window if self.window and self.window < context else None
        return replace(self, scale=self.score_scale, window=window)

    def tensors(self, name: str, hidden_size: int) -> Iterator[TensorSpec]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        rotary = RotaryRows(self.head_dim, self.rope.dims) if self.rope else None
        bias = self.qkv_bias
        yield from weight_and_bias(f"{name}.q", (queries, hidden_size), bias, "query", heads=self.heads, rotary=rotary)
        has_keys = self.kv_layer is None
        k_shape, v_shape = (keys, hidden_size), (self.kv_heads * self.value_head_dim, hidden_size)
        if has_keys:
            yield from weight_and_bias(f"{name}.k", k_shape, bias, "key", heads=self.kv_heads, rotary=rotary)
        if has_keys and not self.v_from_k:
            yield from weight_and_bias(f"{name}.v", v_shape, bias, "value", heads=self.kv_heads)
        if self.gated:
            yield from weight_and_bias(f"{name}.gate", (queries, hidden_size), bias, "linear", heads=self.heads)
        if self.head_gate:
            yield tensor(f"{name}.head_gate", "weight", (self.heads, hidden_size), "linear")
        yield from self._qk_norm_tensors(f"{name}.q_norm", self.heads, rotary)
        if has_keys:
            yield from self._qk_norm_tensors(f"{name}.k_norm", self.kv_heads, rotary)
        if self.v_norm and has_keys:
            yield from self.v_norm.tensors(f"{name}.v_norm", self.head_dim)
        if self.sinks:
            yield tensor(f"{name}.sinks", "weight", (self.heads,), "other")
        if self.indexer and self.rope:
            yield from self.indexer.tensors(f"{name}.indexer", hidden_size, self.kv_heads, self.rope.dims)
        shape = (hidden_size, self.heads * self.value_head_dim)
        yield from weight_and_bias(f"{name}.o", shape, self.out_bias, "attention_output", is_output=True)

    def _qk_norm_tensors(self, name: str, heads: int, rotary: RotaryRows | None) -> Iterator[TensorSpec]:
        if self.qk_norm and self.qk_norm_span == "head":
            yield from self.qk_norm.tensors(name, self.head_dim, rotary=rotary)
        elif self.qk_norm:
            yield from self.qk_norm.tensors(name, heads * self.head_dim, rotary=rotary, heads=heads)

    def faults(self) -> Iterator[str]:
        if self.heads % self.kv_heads:
            yield f"{self.heads} heads cannot share {self.kv_heads} kv heads evenly"
        if self.rope and (self.rope.dims % 2 or not 0 < self.rope.dims <= self.head_dim):
            yield f"rope cannot rotate {self.rope.dims} channels of a head of {self.head_dim}"
        if self.value_dim and (self.gated or self.v_norm or self.v_from_k):
            yield "values of their own size have a gate or a norm, or come from k"
        if self.indexer and not (self.rope and self.rope.dims <= self.indexer.head_dim):
            yield "an indexer's heads have no rope, or no room for it"
