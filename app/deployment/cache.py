"""What a sequence in progress keeps on a GPU: keys and values for its tokens, and the state of recurrent layers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ...canonical.model import DecoderModel, Model
from ...canonical.parts.attention import Attention
from ...canonical.parts.base import Op
from ...canonical.parts.compressed_attention import CompressedAttention
from ...canonical.parts.delta_net import DeltaNet
from ...canonical.parts.indexers import PooledIndexer
from ...canonical.parts.latent_attention import LatentAttention
from ...canonical.parts.layer import Layer
from ...canonical.parts.mamba2 import Mamba2
from ...canonical.parts.ngrams import NgramEmbedding
from ...canonical.parts.short_conv import ShortConv
from ...common.arithmetic import ceil_div
from ...common.errors import UnsupportedError
from ...common.fields import Fields, count, integer, list_of, text
from .sizes import stored_keys

_CACHE_BYTES, _STATE_BYTES = 2, 4


class LayerCache(NamedTuple):
    """In bytes, on one GPU."""

    per_token: int = 0
    window: int | None = None
    """The most tokens that it keeps."""
    fixed: int = 0

    def size(self, tokens: int) -> int:
        return self.fixed + self.per_token * min(tokens, self.window or tokens)


def size_of(layers: Sequence[LayerCache], tokens: int) -> int:
    return sum(layer.size(tokens) for layer in layers)


def layer_caches(model: Model, tp: int, windows: Sequence[int]) -> list[LayerCache]:
    """One for each layer. For a model that is known by name only, it is an estimate from the usual keys.

    The server keeps a whole sequence, but for the `windows` that it is given, which it repeats over the layers.
    """
    if isinstance(model, DecoderModel):
        caches = [_of_layer(layer, model.config.hidden_size, tp) for layer in model.config.layers]
    else:
        caches = _from_keys(stored_keys(model), tp)
    if not windows:
        return caches
    return [cache._replace(window=window) for cache, window in zip(caches, itertools.cycle(windows))]


def _of_layer(layer: Layer, hidden_size: int, tp: int) -> LayerCache:
    caches = [_of_op(op, hidden_size, tp) for op in layer.ops if op.MIXES_TOKENS]
    return LayerCache(sum(each.per_token for each in caches), fixed=sum(each.fixed for each in caches))


def _of_op(op: Op, hidden_size: int, tp: int) -> LayerCache:
    match op:
        case Attention(kv_layer=None):
            values = ceil_div(op.kv_heads, tp) * (op.head_dim + op.value_head_dim)
            return LayerCache((values + _indexer_key(op)) * _CACHE_BYTES)
        case Attention():
            return LayerCache()
        case LatentAttention():  # Every GPU keeps the whole latent.
            return LayerCache((op.kv_rank + op.rope.dims + _indexer_key(op)) * _CACHE_BYTES)
        case CompressedAttention():
            summary = (op.head_dim + _indexer_key(op)) * _CACHE_BYTES
            per_token = ceil_div(summary, op.compressor.ratio) if op.compressor else 0
            return LayerCache(per_token, fixed=op.window * op.head_dim * _CACHE_BYTES)
        case Mamba2() | DeltaNet() | ShortConv():
            return LayerCache(fixed=ceil_div(op.state_values(hidden_size), tp) * _STATE_BYTES)
        case NgramEmbedding():
            return LayerCache(fixed=op.state_values(hidden_size) * _STATE_BYTES)
    raise UnsupportedError(f"weightcast cannot count the cache of {type(op).__name__} layers.")


def _indexer_key(op: Attention | LatentAttention | CompressedAttention) -> int:
    if isinstance(op.indexer, PooledIndexer):
        return ceil_div(op.indexer.head_dim, op.indexer.block)
    return op.indexer.head_dim if op.indexer else 0


def _from_keys(keys: Fields, tp: int) -> list[LayerCache]:
    layers, heads = keys.get("num_hidden_layers", count), keys.get("num_attention_heads", count)
    if rank := keys.get("kv_lora_rank", integer, 0):
        return [LayerCache((rank + keys.get("qk_rope_head_dim", integer, 0)) * _CACHE_BYTES)] * layers
    kv_heads = keys.get("num_key_value_heads", count, heads)
    head_dim = keys.get("head_dim", integer, 0) or keys.get("hidden_size", count) // heads
    attention = LayerCache(2 * ceil_div(kv_heads, tp) * head_dim * _CACHE_BYTES)  # Each GPU has at least one kv head.
    types = keys.get("layer_types", list_of(text), ("full_attention",) * layers)
    return [LayerCache() if kind == "linear_attention" else attention for kind in types]
