"""The rules of Qwen 4's architecture."""

from __future__ import annotations

import math

import numpy as np

from ...canonical.parts.experts import Experts
from ...canonical.parts.ngrams import NgramEmbedding
from ...common.errors import damaged
from ...common.fields import count, integer, list_of
from ...families.rules import Draft
from ...tensors.compose import from_array
from ...tensors.dtypes import I64
from .file import ModelFile

_TABLE = "per_layer_token_embd"
_PUBLISHED_SHARDS = 128


def streams_and_indexer(file: ModelFile, draft: Draft) -> None:
    """It follows `delta_net`."""
    keys = file.keys
    draft["gated_streams.count"] = keys.get("hyper_connection.count", count)
    draft["gated_streams.rank"] = keys.get("hyper_connection.low_rank", count)
    keys.raw("embedding_length_out")  # It is that of all streams, for the layer that drafts tokens.
    draft["pooled_indexer.heads"] = keys.get("attention.indexer.head_count", count)
    draft["pooled_indexer.head_dim"] = keys.get("attention.indexer.key_length", count)
    draft["pooled_indexer.budget"] = keys.get("attention.indexer.top_k", count)
    draft["pooled_indexer.block"] = block = file.largest("attention.compress_ratios")
    if not block:  # The converter writes these zeros if transformers has respelled `layer_types` for it.
        raise damaged(file.origin, "it gives no layer a compression ratio, so llama.cpp would pass by its indexers")


def ngram_embedding(file: ModelFile, draft: Draft) -> None:
    """The file has the table outside its layer, and the hash as keys. Both become tensors of that layer."""
    keys = file.keys
    layers = keys.get("ple.layers", list_of(integer), ())
    if not layers:
        return
    table = file.tensors.get(f"{_TABLE}.weight")
    if len(layers) > 1 or table is None:
        raise damaged(file.origin, "it does not have one table of n-grams, for one layer")
    for name in [name for name in file.tensors if name.startswith(_TABLE)]:
        file.tensors[f"blk.{layers[0]}.{name}"] = file.tensors.pop(name)
    for key in ("ple.layer_multipliers", "ple.head_offsets", "ple.head_vocab_sizes"):
        file.tensors[f"blk.{layers[0]}.{key}"] = from_array(np.array(keys.get(key, list_of(_long_integer)), I64))
    draft["ngrams.longest"] = longest = keys.get("ple.ngram_size", count)
    draft["ngrams.heads_per_length"] = heads = keys.get("ple.heads_per_ngram", count)
    draft["ngrams.width"] = (longest - 1) * heads * keys.get("embedding_length_per_layer_input", count)
    draft["ngrams.rows"], draft["ngrams.shards"] = table.rows, math.gcd(table.rows, _PUBLISHED_SHARDS)
    draft["ngrams.smallest_head"] = min(keys.get("ple.head_vocab_sizes", list_of(count)), default=0)
    draft["ngrams.boundary"] = keys.get("ple.eos_token_id", integer)
    draft["ngrams.conv_width"] = keys.get("ple.conv_kernel", count)
    draft["ngrams.streams"] = draft["gated_streams.count"]
    keys.raw("ple.image_token_id")
    mixer = draft["mixer"]
    draft["ops"] = lambda layer: (NgramEmbedding, mixer(layer), Experts) if layer in layers else None


def _long_integer(value: object) -> int:
    """`integer` takes only what a float holds exactly."""
    if not isinstance(value, int) or not 0 <= value < 2**63:
        raise ValueError("whole numbers of 63 bits")
    return value
