"""The rules of Qwen 4's architecture."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...canonical.config import Config
from ...canonical.model import DecoderModel
from ...canonical.parts.attention import Attention
from ...canonical.parts.delta_net import DeltaNet
from ...canonical.parts.indexers import PooledIndexer
from ...canonical.parts.layer import Layer
from ...canonical.parts.ngrams import NgramEmbedding
from ...canonical.parts.streams import GatedStreams
from ...common.fields import Fields, integer
from ...runtime_formats.gguf.writer import Value
from .sparse import NEEDS_RECENT_BUILD
from .statement import Statement, require

_LONGEST_NGRAM, _MOST_HEADS = 8, 64


def without_ngrams(config: Config) -> Config:
    """For `Architecture.common`."""

    def lessened(layer: Layer) -> Layer:
        return replace(layer, sublayers=tuple(each for each in layer.sublayers if not each.find(NgramEmbedding)))

    return config.map(Layer, lessened)


def streams_and_indexer(config: Config, statement: Statement) -> None:
    streams, indexer = config.first(GatedStreams), config.first(PooledIndexer)
    require(streams.count > 1, "needs several residual streams")
    require(indexer.block > 1, "pools several keys into a block")
    ratios = [indexer.block if layer.find(Attention) else 0 for layer in config.layers]
    statement.keys |= {
        "hyper_connection.count": streams.count,
        "hyper_connection.low_rank": streams.rank,
        "attention.indexer.head_count": indexer.heads,
        "attention.indexer.key_length": indexer.head_dim,
        "attention.indexer.top_k": indexer.budget,
        "attention.compress_ratios": np.array(ratios, np.int32),
    }
    statement.caveats.append(NEEDS_RECENT_BUILD)


def ngram_embedding(config: Config, statement: Statement) -> None:
    indices = [index for index, layer in enumerate(config.layers) if layer.find(NgramEmbedding)]
    if not indices:
        return
    ngrams = config.first(NgramEmbedding)
    require(len(indices) == 1 and config.layers[indices[0]].find(DeltaNet), "has n-grams in one DeltaNet layer only")
    require(ngrams.width == config.hidden_size, "has n-gram embeddings as wide as the model")
    is_small = ngrams.longest <= _LONGEST_NGRAM and ngrams.heads <= _MOST_HEADS
    require(is_small, f"has n-grams of at most {_LONGEST_NGRAM} tokens, in at most {_MOST_HEADS} heads")
    statement.keys |= {
        "ple.layers": np.array(indices, np.int32),
        "ple.ngram_size": ngrams.longest,
        "ple.heads_per_ngram": ngrams.heads_per_length,
        "ple.conv_kernel": ngrams.conv_width,
        "ple.eos_token_id": ngrams.boundary,
        "embedding_length_per_layer_input": ngrams.width // ngrams.heads,
    }


def image_token(model: DecoderModel) -> dict[str, Value]:
    """llama.cpp is given an image without ids, so it hashes this one in their place."""
    token = Fields(model.checkpoint.config if model.checkpoint else {}, "The config").get("image_token_id", integer, 0)
    return {"ple.image_token_id": token} if token and model.config.find(NgramEmbedding) else {}
