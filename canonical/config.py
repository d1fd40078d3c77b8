"""A decoder described by its features, and the tensors that those features imply."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from ..common import limits
from ..common.errors import InputError
from .rope import Llama3Scaling, LongRopeScaling, Rope

Shape = tuple[int, ...]
Activation = Literal["silu", "gelu-erf", "gelu-tanh", "quick-gelu", "relu", "relu2"]
_NAME = re.compile(r"(?:layers\.(\d+)\.)?(?:(mlp\.experts\.)(\d+)\.)?(.+)\.(weight|bias)")


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    """The model's kind of norm on each q and k head, before rope."""
    scale: float | None = None
    """Multiplies the scores. None is head_dim ** -0.5."""
    window: int | None = None
    """Query q sees the keys k with q - window < k <= q."""
    soft_cap: float | None = None
    """Scores become cap * tanh(score / cap)."""
    qkv_clip: float | None = None

    @property
    def score_scale(self) -> float:
        return self.head_dim**-0.5 if self.scale is None else self.scale

    def in_effect(self, context: int) -> Attention:
        """One spelling for each meaning: the scale stated, and no window if it holds the whole context."""
        window = self.window if self.window and self.window < context else None
        return replace(self, scale=self.score_scale, window=window)


@dataclass(frozen=True)
class Experts:
    """Softmax over all experts, then the `active` largest, rescaled to sum to 1 if `renormalize`."""

    count: int
    active: int
    renormalize: bool = True


@dataclass(frozen=True)
class Mlp:
    """down(act(gate(x)) * up(x)) if gated, else down(act(up(x)))."""

    width: int
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False
    experts: Experts | None = None


@dataclass(frozen=True)
class Layer:
    attention: Attention
    mlp: Mlp


@dataclass(frozen=True)
class Norm:
    """How every norm computes, and where the norms stand.

    pre: x += attn(attn_norm(x)); x += mlp(mlp_norm(x))
    post: x = attn_norm(x + attn(x)); x = mlp_norm(x + mlp(x))
    parallel: n = attn_norm(x); x += attn(n) + mlp(n)
    """

    kind: Literal["rms", "layer"] = "rms"
    """A layer norm subtracts the mean and has a bias."""
    eps: float = 1e-5
    placement: Literal["pre", "post", "parallel"] = "pre"
    on_outputs: bool = False
    """Attention and MLP results are also normalised, before they join the residual."""
    offset: bool = False
    """The gain is 1 + weight."""
    final: bool = True


@dataclass(frozen=True)
class Embedding:
    """x = project_in(embed[id] * scale) + positions[p]; logits = head(project_out(final_norm(x)))."""

    vocab_size: int
    tied: bool = False
    scale: float = 1.0
    projected_from: int | None = None
    """The width of the embedding and head, where it is not the hidden size."""
    learned_positions: bool = False
    head_bias: bool = False
    logit_soft_cap: float | None = None


@dataclass(frozen=True)
class Config:
    hidden_size: int
    context: int
    """The longest sequence that the source declares, and the rows of a learned position table."""
    embedding: Embedding
    norm: Norm
    layers: tuple[Layer, ...]

    def __post_init__(self) -> None:
        limits.within("The config's layer count", len(self.layers), limits.LAYERS)
        limits.within("The config's vocabulary", self.vocab_size, limits.VOCABULARY)
        experts = sum(layer.mlp.experts.count for layer in self.layers if layer.mlp.experts)
        limits.within("The config's count of expert tensors", 3 * experts, limits.TENSORS)
        for fault in self._faults():
            raise InputError(f"The model's config is inconsistent: {fault}. Correct it, or override it with --set.")

    @property
    def vocab_size(self) -> int:
        return self.embedding.vocab_size

    def with_embedding(self, **changes: Any) -> Config:
        return replace(self, embedding=replace(self.embedding, **changes))

    def map_attention(self, change: Callable[[Attention], Attention]) -> Config:
        """This config with `change` applied to every layer's attention."""
        return replace(self, layers=tuple(replace(each, attention=change(each.attention)) for each in self.layers))

    def map_mlp(self, change: Callable[[Mlp], Mlp]) -> Config:
        """This config with `change` applied to every layer's MLP."""
        return replace(self, layers=tuple(replace(each, mlp=change(each.mlp)) for each in self.layers))

    def shapes(self) -> dict[str, Shape]:
        """The name and shape of every tensor of such a model. Matrices are [out, in]."""
        embedding, hidden = self.embedding, self.hidden_size
        table = (self.vocab_size, embedding.projected_from or hidden)
        shapes: dict[str, Shape] = {"embed.weight": table}
        if embedding.projected_from:
            shapes["project_in.weight"] = (hidden, embedding.projected_from)
        if embedding.learned_positions:
            shapes["positions.weight"] = (self.context, hidden)
        for index, layer in enumerate(self.layers):
            shapes.update((f"layers.{index}.{name}", shape) for name, shape in self._layer_shapes(layer))
        if self.norm.final:
            shapes.update(self._norm("final_norm", hidden))
        if embedding.projected_from:
            shapes["project_out.weight"] = (embedding.projected_from, hidden)
        if not embedding.tied:
            shapes["head.weight"] = table
        if embedding.head_bias:
            shapes["head.bias"] = (self.vocab_size,)
        return shapes

    def _layer_shapes(self, layer: Layer) -> Iterator[tuple[str, Shape]]:
        attention, mlp, hidden = layer.attention, layer.mlp, self.hidden_size
        queries, keys = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
        yield from self._norm("attn_norm", hidden)
        for name, rows in (("q", queries), ("k", keys), ("v", keys)):
            yield from _linear(f"attn.{name}", rows, hidden, attention.qkv_bias)
        if attention.qk_norm:
            yield from self._norm("attn.q_norm", attention.head_dim)
            yield from self._norm("attn.k_norm", attention.head_dim)
        yield from _linear("attn.o", hidden, queries, attention.out_bias)
        if self.norm.on_outputs:
            yield from self._norm("attn_out_norm", hidden)
        if self.norm.placement != "parallel":
            yield from self._norm("mlp_norm", hidden)
        if mlp.experts:
            yield "mlp.router.weight", (mlp.experts.count, hidden)
        for prefix in [f"mlp.experts.{e}" for e in range(mlp.experts.count)] if mlp.experts else ["mlp"]:
            if mlp.gated:
                yield from _linear(f"{prefix}.gate", mlp.width, hidden, mlp.bias)
            yield from _linear(f"{prefix}.up", mlp.width, hidden, mlp.bias)
            yield from _linear(f"{prefix}.down", hidden, mlp.width, mlp.bias)
        if self.norm.on_outputs:
            yield from self._norm("mlp_out_norm", hidden)

    def _norm(self, name: str, width: int) -> Iterator[tuple[str, Shape]]:
        yield f"{name}.weight", (width,)
        if self.norm.kind == "layer":
            yield f"{name}.bias", (width,)

    def _faults(self) -> Iterator[str]:
        yield from _not_positive(
            hidden_size=self.hidden_size,
            context_length=self.context,
            vocabulary_size=self.vocab_size,
            layer_count=len(self.layers),
            norm_epsilon=self.norm.eps,
            embedding_scale=self.embedding.scale,
            logit_soft_cap=self.embedding.logit_soft_cap,
        )
        for layer in dict.fromkeys(self.layers):
            yield from _attention_faults(layer.attention)
            yield from _not_positive(MLP_width=layer.mlp.width)
            experts = layer.mlp.experts
            if experts and not 0 < experts.active <= experts.count:
                yield f"{experts.active} of {experts.count} experts are active"


class TensorName(NamedTuple):
    """The parts of a name of `Config.shapes`."""

    layer: int | None
    expert: int | None
    module: str
    """Without the numbers: "attn.q", "mlp.experts.up", "head"."""
    kind: str
    """"weight" or "bias"."""

    @classmethod
    def parse(cls, name: str) -> TensorName:
        layer, experts, expert, module, kind = _NAME.findall(name)[0]
        return cls(int(layer) if layer else None, int(expert) if expert else None, experts + module, kind)


def _linear(name: str, rows: int, columns: int, bias: bool) -> Iterator[tuple[str, Shape]]:
    yield f"{name}.weight", (rows, columns)
    if bias:
        yield f"{name}.bias", (rows,)


def _not_positive(**values: float | None) -> Iterator[str]:
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            yield f"the {name.replace('_', ' ')} is {value}"


def _attention_faults(attention: Attention) -> Iterator[str]:
    yield from _not_positive(
        head_count=attention.heads,
        kv_head_count=attention.kv_heads,
        head_size=attention.head_dim,
        attention_scale=attention.scale,
        sliding_window=attention.window,
        attention_soft_cap=attention.soft_cap,
    )
    if attention.heads % attention.kv_heads:
        yield f"{attention.heads} heads cannot share {attention.kv_heads} kv heads evenly"
    rope = attention.rope
    if rope is None:
        return
    scaling = rope.scaling
    yield from _not_positive(
        rope_base=rope.theta,
        rope_scaling_factor=getattr(scaling, "factor", None),
        original_context_length=getattr(scaling, "original_context", None),
    )
    if rope.dims % 2 or not 0 < rope.dims <= attention.head_dim:
        yield f"rope cannot rotate {rope.dims} channels of a head of {attention.head_dim}"
    if isinstance(scaling, LongRopeScaling) and {len(scaling.short), len(scaling.long)} != {rope.dims // 2}:
        yield f"longrope has {len(scaling.short)} short and {len(scaling.long)} long factors, not {rope.dims // 2}"
    if isinstance(scaling, Llama3Scaling) and scaling.high_freq_factor <= scaling.low_freq_factor:
        yield "llama3 rope scaling needs a high_freq_factor above its low_freq_factor"
