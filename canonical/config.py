"""A decoder as a tree of parts, and the tensors that those parts own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..common import limits
from ..common.errors import InputError, UnsupportedError
from .parts.attention import Attention
from .parts.base import Feature, Part, distinct
from .parts.embedding import Embedding, LmHead
from .parts.experts import Router
from .parts.latent_attention import LatentAttention
from .parts.layer import Layer, Sublayer
from .parts.layer_inputs import LayerInputGate
from .parts.ngrams import NgramEmbedding
from .parts.norm import Norm
from .parts.tensor_spec import Shape, TensorSpec, layer_prefix
from .parts.wiring import Wiring


def _has_own_head_size(config: Config) -> bool:
    return any(each.heads * each.head_dim != config.hidden_size for each in config.find_all(Attention))


def _has_mixed_layers(config: Config) -> bool:
    windowless = (layer.map(Attention, lambda each: replace(each, window=None)) for layer in distinct(config.layers))
    return len({layer.ops for layer in windowless}) > 1


def _has_mixed_norms(config: Config) -> bool:
    wirings = set(map(Wiring.of, distinct(config.layers)))
    return None in wirings or len(wirings) > 1 or len(set(config.find_all(Norm))) > 1


@dataclass(frozen=True)
class Config(Part):
    """logits = head(final_norm(layers(embedding(ids))))."""

    hidden_size: int
    context: int
    """The longest sequence that the source declares, and the rows of a learned position table."""
    embedding: Embedding
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    head: LmHead

    NEEDS_FEATURE = False
    POSITIVE = ("hidden_size", "context")
    FEATURES = (
        Feature("head-size", "a head size other than hidden size / heads", when=_has_own_head_size),
        Feature("no-final-norm", "no final norm", when=lambda config: config.final_norm is None),
        Feature("mixed-layers", "layers that differ in more than their window", when=_has_mixed_layers),
        Feature("mixed-norms", "norms that differ in kind or in place", when=_has_mixed_norms),
    )

    def __post_init__(self) -> None:
        limits.within("The config's layer count", len(self.layers), limits.LAYERS)
        first_equal: dict[Layer, Layer] = {}
        shared = {id(layer): first_equal.setdefault(layer, layer) for layer in distinct(self.layers)}
        object.__setattr__(self, "layers", tuple(shared[id(layer)] for layer in self.layers))
        limits.within("The config's vocabulary", self.vocab_size, limits.VOCABULARY)
        experts = sum(layer.experts.count for layer in self.layers if layer.experts)
        limits.within("The config's count of expert tensors", 3 * experts, limits.TENSORS)
        for fault in self.all_faults():
            raise InputError(f"The model's config is inconsistent: {fault}. Correct it, or override it with --set.")

    def faults(self) -> Iterator[str]:
        if not self.layers:
            yield "it has no layers"
        inputs = self.embedding.layer_inputs
        if any(not inputs or gate.width != inputs.width for gate in self.find_all(LayerInputGate)):
            yield "a layer takes in a per-layer embedding that the model does not have"
        sublayers = (each for each in self.find_all(Sublayer) if not each.op.READS_ALL_STREAMS)
        if any(sublayer.streams != self.head.streams for sublayer in sublayers):
            yield "its sublayers and its lm_head differ in their residual streams"
        if any(router.table_rows not in (None, self.vocab_size) for router in self.find_all(Router)):
            yield "a table of experts does not have a row for each token"
        sparse = next((each for each in self.find_all(LatentAttention) if each.indexer or each.reuses_picks), None)
        if sparse and sparse.reuses_picks:
            yield "a layer reuses the keys that an indexer picked, but no earlier layer has one"
        caches: dict[int, tuple[int, int]] = {}
        for index, layer in enumerate(self.layers):
            for attention in (op for op in layer.ops if isinstance(op, Attention)):
                shape = attention.kv_heads, attention.head_dim
                if attention.kv_layer is None:
                    caches[index] = shape
                elif caches.get(attention.kv_layer) != shape:
                    yield f"layer {index} reads keys and values that layer {attention.kv_layer} does not have"

    @property
    def vocab_size(self) -> int:
        return self.embedding.vocab_size

    @functools.cached_property
    def wiring(self) -> Wiring:
        """That of every layer. For code that does not handle the feature mixed-norms."""
        wiring, *others = set(map(Wiring.of, distinct(self.layers)))
        if wiring is None or others:
            raise UnsupportedError("This model's layers differ in their norms.")
        return wiring

    def with_embedding(self, **changes: Any) -> Config:
        return replace(self, embedding=replace(self.embedding, **changes))

    def with_head(self, **changes: Any) -> Config:
        return replace(self, head=replace(self.head, **changes))

    def map_attention(self, change: Callable[[Attention], Attention]) -> Config:
        return self.map(Attention, change)

    def in_effect(self) -> Config:
        """One spelling for each meaning, so that two configs can be compared."""
        config = self.map_attention(lambda attention: attention.in_effect(self.context))
        if config.find(NgramEmbedding):
            return config.map(NgramEmbedding, lambda ngrams: replace(ngrams, shards=1))
        return config

    def tensors(self) -> Iterator[TensorSpec]:
        """Every tensor of such a model, in the order of the forward pass."""
        return (spec.in_layer(layer) for layer, specs in self.tensor_groups for spec in specs)

    @functools.cached_property
    def tensor_groups(self) -> list[tuple[int | None, list[TensorSpec]]]:
        """The tensors before the layers, of each layer by its number, and after them. Equal layers share one list.

        Names here lack the `layer_prefix`. This is the quick way through the many tensors of a mixture.
        """
        size = self.hidden_size
        before = list(self.embedding.tensors(size, self.context, len(self.layers)))
        shared = {id(layer): list(layer.tensors(size)) for layer in distinct(self.layers)}
        after = list(self.final_norm.tensors("final_norm", size)) if self.final_norm else []
        after += self.head.tensors(size, self.embedding)
        return [(None, before), *((index, shared[id(layer)]) for index, layer in enumerate(self.layers)), (None, after)]

    def named_shapes(self) -> Iterator[tuple[str, Shape]]:
        for layer, specs in self.tensor_groups:
            prefix = layer_prefix(layer)
            for spec in specs:
                yield prefix + spec.name, spec.shape

    def shapes(self) -> dict[str, Shape]:
        return dict(self.named_shapes())
