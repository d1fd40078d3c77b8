"""The rules of the architectures with an indexer: DeepSeek V3.2 and V4, GLM-5, and MiniMax M3."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ...canonical.config import Config
from ...canonical.parts.attention import Attention
from ...canonical.parts.compressed_attention import CompressedAttention, Compressor
from ...canonical.parts.experts import Router
from ...canonical.parts.indexers import BlockIndexer, Indexer
from ...canonical.parts.latent_attention import LatentAttention
from ...canonical.parts.mlp import Mlp
from ...canonical.parts.norm import Norm
from ...canonical.parts.rope import YarnScaling, yarn_magnitude
from ...canonical.parts.streams import Streams
from ...common.coded import Coded
from .rope import MAGNITUDE, Scalings, state_rope
from .statement import Statement, only, require

NEEDS_RECENT_BUILD = Coded(
    "sparse-needs-recent-build",
    "llama.cpp up to at least build 9222 has no sparse attention: it refuses this file, or attends to all keys.",
)
_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
_HADAMARD_BLOCK = 64
_V4_LAYERS = {(None, False), (Compressor(4, overlaps=True), True), (Compressor(128), False)}
"""Each kind's compressor, and whether it has an indexer."""


def without_indexers(config: Config) -> Config:
    """For `Architecture.common`."""
    config = config.map(LatentAttention, lambda latent: replace(latent, indexer=None, reuses_picks=False))
    return config.map_attention(lambda attention: replace(attention, indexer=None))


def indexer(config: Config, statement: Statement) -> None:
    found = only(config.find_all(Indexer), "indexer")
    require(found, "needs a layer with an indexer")
    assert found
    require(found.head_dim % _HADAMARD_BLOCK == 0, f"needs indexer heads of a multiple of {_HADAMARD_BLOCK} channels")
    statement.keys |= {
        "attention.indexer.head_count": found.heads,
        "attention.indexer.key_length": found.head_dim,
        "attention.indexer.top_k": found.picks,
    }
    statement.caveats.append(NEEDS_RECENT_BUILD)


def sparse_in_every_layer(config: Config, statement: Statement) -> None:
    is_sparse = all(each.indexer or each.reuses_picks for each in config.find_all(LatentAttention))
    require(is_sparse, "has sparse attention in every layer")


def deepseek32_magnitude(config: Config, statement: Statement) -> None:
    """Unlike deepseek2, it takes YaRN's `mscale` as 1 beside any `mscale_all_dim`. The factor on rope undoes that."""
    scaling, multiplier = config.find(YarnScaling), statement.keys.get(_MULTIPLIER)
    if scaling and isinstance(multiplier, float):
        assumed = yarn_magnitude(scaling.factor) / yarn_magnitude(scaling.factor, 10 * multiplier)
        statement.keys[MAGNITUDE] = scaling.magnitude / assumed


def glm_layers(config: Config, statement: Statement) -> None:
    require(_MULTIPLIER not in statement.keys, "has no scale on attention along with YaRN")
    has_own = [layer.find(Indexer) is not None for layer in config.layers]
    statement.keys["attention.indexer.types"] = np.array(has_own)


def block_indexer(config: Config, statement: Statement) -> None:
    found = only(config.find_all(BlockIndexer), "indexer")
    assert found
    require(found.norm == config.wiring.norm, "has one kind of norm, with one epsilon")
    statement.keys |= {
        "attention.indexer.head_count": config.first(Attention).kv_heads,
        "attention.indexer.key_length": found.head_dim,
        "attention.indexer.top_k": found.picks,
        "attention.indexer.block_size": found.block,
        "attention.indexer.local_blocks": found.local_blocks,
        "attention.indexer.types": np.array([layer.attention.indexer is not None for layer in config.layers]),
    }
    statement.caveats.append(NEEDS_RECENT_BUILD)
    statement.warn(
        "sparse-needs-flash-attention",
        "llama.cpp picks blocks of keys only with flash attention, and with a cache for each sequence: start it with "
        f"--flash-attn on --no-kv-unified. Otherwise it is exact for {found.picks * found.block:,} tokens only.",
    )


def without_kinds_of_layer(config: Config) -> Config:
    """For `Architecture.common`."""
    first = config.first(CompressedAttention)
    config = config.map(Router, lambda router: replace(router, table_rows=None, selection_bias=False))
    return config.map(CompressedAttention, lambda op: replace(op, compressor=None, indexer=None, rope=first.rope))


def compressed_attention(config: Config, statement: Statement) -> None:
    ops = [layer.first(CompressedAttention) for layer in config.layers]
    kinds = {(op.compressor, op.indexer is not None) for op in ops}
    require(kinds <= _V4_LAYERS, "compresses by 4 with an indexer, or by 128 without one")
    statement.keys |= {
        "attention.head_count": ops[0].heads,
        "attention.head_count_kv": 1,
        "attention.key_length": ops[0].head_dim,
        "attention.value_length": ops[0].head_dim,
        "attention.q_lora_rank": ops[0].q_rank,
        "attention.sliding_window": ops[0].window,
        "attention.output_group_count": ops[0].out_groups,
        "attention.output_lora_rank": ops[0].out_rank,
        "attention.compress_ratios": np.array([op.compressor.ratio if op.compressor else 0 for op in ops], np.int32),
    }
    _state_both_ropes(ops, statement)


def _state_both_ropes(ops: list[CompressedAttention], statement: Statement) -> None:
    """The keys of the scaling count only for the layers with a compressor."""
    scaled = only((op.rope for op in ops if op.compressor), "rope") or ops[0].rope
    plain = only((op.rope for op in ops if not op.compressor), "rope") or replace(scaled, scaling=None)
    require(plain == replace(scaled, theta=plain.theta, scaling=None), "has another rope in its windowed layers")
    is_yarn = isinstance(scaled.scaling, YarnScaling) and math.isclose(scaled.magnitude, 1)
    require(is_yarn or not scaled.scaling, "has no rope scaling but YaRN with an attention_factor of 1")
    state_rope(replace(scaled, theta=plain.theta), Scalings(), statement)
    statement.keys.pop(MAGNITUDE, None)
    statement.keys["attention.compress_rope_freq_base"] = float(scaled.theta)


def v4_layers(config: Config, statement: Statement) -> None:
    routers = [layer.first(Router) for layer in config.layers]
    by_token = [router.table_rows is not None for router in routers]
    is_right = by_token == sorted(by_token, reverse=True) == [not router.selection_bias for router in routers]
    require(is_right, "picks experts by token in its first layers, and with a selection bias in the others")
    streams = config.first(Streams)
    require(streams.count == 4, "has four residual streams")
    require(streams.norm_eps == config.first(Norm).eps, "has one kind of norm, with one epsilon")
    statement.keys |= {
        "hash_layer_count": sum(by_token),
        "hyper_connection.count": streams.count,
        "hyper_connection.sinkhorn_iterations": streams.rounds,
        "hyper_connection.epsilon": float(streams.eps),
        "swiglu_clamp_exp": np.full(len(routers), config.first(Mlp).limit or 0, np.float32),
    }
