"""The two ends of a model: from token ids to vectors, and from vectors to logits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from .base import Feature, Part
from .layer_inputs import LayerInputs
from .norm import Norm
from .streams import GatedStreams, Streams
from .tensor_spec import Shape, TensorSpec, tensor


@dataclass(frozen=True)
class Embedding(Part):
    """x = norm(project_in(embed[id] * scale) + positions[p])."""

    vocab_size: int
    scale: float = 1.0
    projected_from: int | None = None
    """The width of the embedding and the head, where it is not the hidden size."""
    learned_positions: bool = False
    norm: Norm | None = None
    layer_inputs: LayerInputs | None = None

    GROUP = "embedding"
    NEEDS_FEATURE = False
    POSITIVE = ("vocab_size", "scale")
    FEATURES = (
        Feature("learned-positions", "learned positions", "learned_positions"),
        Feature("embedding-scale", "scaled embeddings", "scale"),
        Feature("projected-embedding", "projected embeddings", "projected_from"),
        Feature("embedding-norm", "a norm on the embeddings", "norm"),
        Feature("layer-inputs", "per-layer embeddings", "layer_inputs"),
    )

    def table_shape(self, hidden_size: int) -> Shape:
        return self.vocab_size, self.projected_from or hidden_size

    def tensors(self, hidden_size: int, context: int, layers: int) -> Iterator[TensorSpec]:
        yield tensor("embed", "weight", self.table_shape(hidden_size), "embedding")
        if self.projected_from:
            yield tensor("project_in", "weight", (hidden_size, self.projected_from), "linear")
        if self.learned_positions:
            yield tensor("positions", "weight", (context, hidden_size), "positions")
        if self.norm:
            yield from self.norm.tensors("embed_norm", hidden_size)
        if self.layer_inputs:
            yield from self.layer_inputs.tensors(hidden_size, self.vocab_size, layers)


@dataclass(frozen=True)
class LmHead(Part):
    """logits = soft_cap(scale * head(project_out(x)))."""

    tied: bool = False
    """Whether its matrix is the embedding."""
    bias: bool = False
    soft_cap: float | None = None
    scale: float = 1.0
    streams: Streams | GatedStreams | None = None
    """Those of the layers. They are merged before the final norm."""

    GROUP = "head"
    NEEDS_FEATURE = False
    FREE_FIELDS = ("tied",)
    POSITIVE = ("soft_cap", "scale")
    FEATURES = (
        Feature("head-bias", "a bias on the output head", "bias", droppable=True),
        Feature("logit-soft-cap", "a soft cap on logits", "soft_cap", droppable=True),
        Feature("logit-scale", "a scale on logits", "scale"),
        Feature("merged-streams", "an lm_head that merges several residual streams", "streams"),
    )

    def tensors(self, hidden_size: int, embedding: Embedding) -> Iterator[TensorSpec]:
        if self.streams:
            yield from self.streams.tensors("final_streams", hidden_size, only_reads=True)
        if embedding.projected_from:
            yield tensor("project_out", "weight", (embedding.projected_from, hidden_size), "linear")
        if not self.tied:
            yield tensor("head", "weight", embedding.table_shape(hidden_size), "lm_head")
        if self.bias:
            yield tensor("head", "bias", (embedding.vocab_size,), "lm_head")
