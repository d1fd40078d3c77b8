"""DeepSeek V4's attention: over a window of recent tokens, and over summaries of all earlier ones."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from .base import Feature, Op, Part
from .indexers import Indexer
from .norm import Norm
from .rope import Rope
from .tensor_spec import TensorSpec, tensor


@dataclass(frozen=True)
class Compressor(Part):
    """Makes one summary of each run of `ratio` tokens, which has the position of the first.

    Channel by channel, it is the mean of kv(x) under the weights softmax(gate(x) + offsets[place in the run]).
    """

    ratio: int
    overlaps: bool = False
    """Whether the run before takes part too. It uses the first half of each projection, and the own run the second."""

    NEEDS_FEATURE = False
    FREE_FIELDS = ("overlaps",)
    POSITIVE = ("ratio",)

    def tensors(self, name: str, hidden_size: int, head_dim: int, norm: Norm) -> Iterator[TensorSpec]:
        width = 2 * head_dim if self.overlaps else head_dim
        yield tensor(f"{name}.kv", "weight", (width, hidden_size), "steering")
        yield tensor(f"{name}.gate", "weight", (width, hidden_size), "steering")
        yield tensor(f"{name}.offsets", "weight", (self.ratio, width), "other", keeps_precision=True)
        yield from norm.tensors(f"{name}.norm", head_dim)


@dataclass(frozen=True)
class CompressedAttention(Op):
    """All heads share one vector for each token, which is both key and value. Each head has a sink.

    Rope turns the last channels, and turns each head's result back by its query's position. The output projection so
    depends on the order of those channels, and they stay as published: here alone, rope pairs neighbours.
    """

    heads: int
    head_dim: int
    q_rank: int
    """The length of the latent that the queries come from."""
    rope: Rope
    norm: Norm
    """On that latent, on keys and on summaries; and without its gain, on each query."""
    window: int
    out_groups: int
    out_rank: int
    """Each of `out_groups` runs of heads is projected to this length by a matrix of its own, before the output's."""
    compressor: Compressor | None = None
    """With it, a query also sees the summary of each run that is complete."""
    indexer: Indexer | None = None
    """With it, only of those that it picks. Its keys are summaries too, by a compressor of its own."""

    NAME = "attn"
    GROUP = "compressed"
    MIXES_TOKENS = True
    FREE_FIELDS = ("compressor", "indexer")
    POSITIVE = ("heads", "head_dim", "q_rank", "window", "out_groups", "out_rank")
    FEATURES = (Feature("compressed-attention", "attention over summaries of earlier tokens"),)

    def tensors(self, name: str, hidden_size: int) -> Iterator[TensorSpec]:
        queries = self.heads * self.head_dim
        yield tensor(f"{name}.q_down", "weight", (self.q_rank, hidden_size), "linear")
        yield from self.norm.tensors(f"{name}.q_latent_norm", self.q_rank)
        yield tensor(f"{name}.q_up", "weight", (queries, self.q_rank), "query", heads=self.heads)
        yield tensor(f"{name}.kv", "weight", (self.head_dim, hidden_size), "linear")
        yield from self.norm.tensors(f"{name}.kv_norm", self.head_dim)
        if self.compressor:
            yield from self.compressor.tensors(f"{name}.compressor", hidden_size, self.head_dim, self.norm)
        if self.compressor and self.indexer:
            stem = f"{name}.indexer"
            yield from self.indexer.query_tensors(stem, hidden_size, self.q_rank)
            yield from self.compressor.tensors(f"{stem}.compressor", hidden_size, self.indexer.head_dim, self.norm)
        yield tensor(f"{name}.sinks", "weight", (self.heads,), "other", keeps_precision=True)
        of_each = tensor(f"{name}.o_down", "weight", (self.out_rank, queries // self.out_groups), "linear")
        yield from (of_each._replace(name=f"{name}.o_down.{group}.weight") for group in range(self.out_groups))
        shape = (hidden_size, self.out_groups * self.out_rank)
        yield tensor(f"{name}.o", "weight", shape, "attention_output", is_output=True)

    def faults(self) -> Iterator[str]:
        if self.heads % self.out_groups:
            yield f"{self.heads} heads do not make {self.out_groups} equal groups"
        narrowest = min(self.head_dim, self.indexer.head_dim) if self.indexer else self.head_dim
        if self.rope.dims % 2 or not 0 < self.rope.dims <= narrowest:
            yield f"rope cannot rotate {self.rope.dims} channels of a head of {narrowest}"
        if self.indexer and not self.compressor:
            yield "an indexer has no summaries to pick from"
