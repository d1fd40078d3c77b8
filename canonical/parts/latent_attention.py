"""Multi-head latent attention (MLA), as in DeepSeek V2 and V3."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from .base import Feature, Op
from .indexers import Indexer
from .norm import Norm
from .rope import Rope
from .tensor_spec import RotaryRows, TensorSpec, tensor, weight_and_bias


@dataclass(frozen=True)
class LatentAttention(Op):
    """Keys and values are expanded from one short vector for each token, the latent, which is all that is cached.

    A q or k head is `plain_dim` channels without rope and then `rope.dims` with it. All heads share the latter of k.
    """

    heads: int
    kv_rank: int
    """The length of the latent."""
    plain_dim: int
    value_dim: int
    rope: Rope
    norm: Norm
    """On the latents."""
    q_rank: int | None = None
    """The length of a latent that the queries come from, if they have one."""
    bias: bool = False
    """On the projections into the latents, and on the output."""
    scale: float | None = None
    """Multiplies the scores. None is head_dim ** -0.5."""
    indexer: Indexer | None = None
    """With it, a query sees only the keys that it picks."""
    reuses_picks: bool = False
    """Whether a query sees the keys that the nearest earlier indexer picked for it."""

    NAME = "attn"
    GROUP = "latent"
    MIXES_TOKENS = True
    FREE_FIELDS = ("q_rank", "scale")
    POSITIVE = ("heads", "kv_rank", "q_rank", "plain_dim", "value_dim", "scale")
    FEATURES = (
        Feature("latent-attention", "latent attention"),
        Feature("latent-attention-bias", "biases in latent attention", "bias"),
        Feature("sparse-attention", "an indexer that picks the keys to attend to", "indexer"),
        Feature("reused-picks", "layers that attend to the keys that another picked", "reuses_picks"),
    )

    @property
    def head_dim(self) -> int:
        return self.plain_dim + self.rope.dims

    @property
    def score_scale(self) -> float:
        return self.head_dim**-0.5 if self.scale is None else self.scale

    def tensors(self, name: str, hidden_size: int) -> Iterator[TensorSpec]:
        queries = self.heads * self.head_dim
        in_heads = RotaryRows(self.head_dim, self.rope.dims, self.plain_dim)
        if self.q_rank:
            yield from weight_and_bias(f"{name}.q_down", (self.q_rank, hidden_size), self.bias, "linear")
            yield from self.norm.tensors(f"{name}.q_latent_norm", self.q_rank)
            yield tensor(f"{name}.q_up", "weight", (queries, self.q_rank), "query", heads=self.heads, rotary=in_heads)
        else:
            yield tensor(f"{name}.q", "weight", (queries, hidden_size), "query", heads=self.heads, rotary=in_heads)

        cached = self.kv_rank + self.rope.dims
        after_latent = RotaryRows(cached, self.rope.dims, self.kv_rank)
        yield from weight_and_bias(f"{name}.kv_down", (cached, hidden_size), self.bias, "linear", rotary=after_latent)
        yield from self.norm.tensors(f"{name}.kv_latent_norm", self.kv_rank)
        expanded = self.heads * (self.plain_dim + self.value_dim)  # Each head's key rows, then its value rows.
        yield tensor(f"{name}.kv_up", "weight", (expanded, self.kv_rank), "linear", heads=self.heads)
        if self.indexer and self.q_rank:
            yield from self.indexer.tensors(f"{name}.indexer", hidden_size, self.q_rank, self.rope.dims)

        values = self.heads * self.value_dim
        yield from weight_and_bias(f"{name}.o", (hidden_size, values), self.bias, "attention_output", is_output=True)

    def faults(self) -> Iterator[str]:
        if self.rope.dims % 2 or self.rope.dims < 1:
            yield f"rope cannot rotate {self.rope.dims} channels"
        if self.indexer and (self.reuses_picks or not self.q_rank or self.indexer.head_dim < self.rope.dims):
            yield "an indexer lacks a latent for its queries or room for rope, or is in a layer that reuses picks"
