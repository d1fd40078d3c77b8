"""Qwen 4: Qwen 3.5 with gated residual streams for its norms, sparse attention, and hashed n-gram embeddings."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.delta_net import DeltaNet
from ..canonical.parts.experts import Experts
from ..canonical.parts.indexers import PooledIndexer
from ..canonical.parts.ngrams import NgramEmbedding
from ..canonical.parts.streams import GatedStreams
from ..common import limits
from ..common.arithmetic import ceil_div
from ..common.errors import InputError
from ..common.fields import Fields, count, integer, list_of, text
from . import llama, qwen, qwen3_next
from .base.family import Family
from .naming import Naming
from .naming.steps import DepthwiseConv, Digits
from .rules import FULL, SILU, Draft, Key, OnlyWith, Requires, Rule, flag
from .rules.rope_scaling import SHARE

_MOST_ROWS = 2**31
_MOST_HEADS = 1024
"""Of all layers' tables. Each takes a search for a prime."""


class OutputGate:
    def read(self, fields: Fields, draft: Draft) -> None:
        gate = fields.get("output_gate_type", text, "silu")
        if gate not in ("sigmoid", *SILU):
            raise InputError(f"{fields.origin}: output_gate_type must be sigmoid or silu. Correct it with --set.")
        draft["delta.sigmoid_gate"] = gate == "sigmoid"

    def write(self, config: Config) -> Mapping[str, Any]:
        is_sigmoid = any(delta.sigmoid_gate for delta in config.find_all(DeltaNet))
        return {"output_gate_type": "sigmoid" if is_sigmoid else "silu"}


class Ngrams:
    """The heads of all layers' tables have the successive primes as their row counts."""

    SIZES = (
        Key("ngram_size", "ngrams.longest"),
        Key("heads_per_ngram", "ngrams.heads_per_length"),
        Key("ple_conv_kernel_size", "ngrams.conv_width"),
        Key("split_ngram_parts", "ngrams.shards"),
    )

    def read(self, fields: Fields, draft: Draft) -> None:
        layers = sorted({number - 1 for number in fields.get("ple_layer_ids", list_of(count), ())})
        if not layers:
            return
        boundary = next(iter(fields.get("eos_token_id", list_of(integer), ())), None)
        if layers[-1] >= draft["layers"] or boundary is None:
            raise InputError(
                f"{fields.origin}: ple_layer_ids must count layers from 1, and needs an eos_token_id beside it. "
                "Correct that with --set."
            )
        for rule in self.SIZES:
            rule.read(fields, draft)
        heads = (draft["ngrams.longest"] - 1) * draft["ngrams.heads_per_length"]
        least = fields.get("ngram_vocab_size_base", count)
        limits.within(f"{fields.origin}: the count of n-gram heads", heads * len(layers), _MOST_HEADS)
        limits.within(f"{fields.origin}: the rows of an n-gram table", max(heads, 1) * least, _MOST_ROWS)
        primes, padding = _primes_from(least), fields.get("make_ngram_vocab_size_divisible_by", count)
        sizes = {layer: list(itertools.islice(primes, heads)) for layer in layers}
        draft["ngrams.rows"] = lambda layer: ceil_div(sum(sizes.get(layer, ())), padding) * padding
        draft["ngrams.smallest_head"] = lambda layer: min(sizes.get(layer, ()), default=0)
        draft["ngrams.width"] = fields.get("ple_embed_dim", count, draft["hidden_size"])
        draft["ngrams.boundary"], draft["ngrams.streams"] = boundary, draft["gated_streams.count"]
        mixer = draft["mixer"]
        draft["ops"] = lambda layer: (NgramEmbedding, mixer(layer), Experts) if layer in layers else None

    def write(self, config: Config) -> Mapping[str, Any]:
        found = {index + 1: each for index, layer in enumerate(config.layers) if (each := layer.find(NgramEmbedding))}
        if not found:
            return {"ple_layer_ids": []}
        first = next(iter(found.values()))
        return {
            "ple_layer_ids": list(found),
            **OnlyWith(NgramEmbedding, self.SIZES).write(config),
            "ple_embed_dim": first.width,
            "ngram_vocab_size_base": first.smallest_head,
            "make_ngram_vocab_size_divisible_by": math.gcd(*(each.rows for each in found.values())),
            "eos_token_id": first.boundary,
        }


def _primes_from(least: int) -> Iterator[int]:
    candidates = itertools.count(max(least, 2))
    return (each for each in candidates if all(each % factor for factor in range(2, math.isqrt(each) + 1)))


RULES: tuple[Rule, ...] = (
    *qwen3_next.LAYERS,
    qwen3_next.Mixers(attention=("indexed_attention", FULL)),
    OutputGate(),
    Key("hc_count", "gated_streams.count"),
    Key("hc_lowrank", "gated_streams.rank"),
    OnlyWith(
        PooledIndexer,
        (
            Key("indexer_n_heads", "pooled_indexer.heads"),
            Key("indexer_head_dim", "pooled_indexer.head_dim"),
            Key("indexer_compress_ratio", "pooled_indexer.block"),
            Key("indexer_budget", "pooled_indexer.budget"),
            Requires("indexer_kv_heads", 1, written=True),
        ),
    ),
)
DEFAULTS = (
    qwen3_next.DEFAULTS
    | {"vocab_size": 248320, "num_hidden_layers": 40, SHARE: 1.0, "hc_count": 4, "hc_lowrank": 320}
    | {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True}
    | {"ngram_size": 3, "heads_per_ngram": 8, "ple_conv_kernel_size": 4, "split_ngram_parts": 512}
    | {"ngram_vocab_size_base": 20_000_000, "make_ngram_vocab_size_divisible_by": 128}
)
INDEXER = {"indexer_n_heads": 4, "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
FIXED = {**qwen3_next.FIXED, "attention.indexer": PooledIndexer, "wiring.placement": "none", "final_norm": False}
FIXED |= {"wiring.streams": GatedStreams, "head.streams": GatedStreams}

_STREAMS = {
    "attn_streams": "attn_hyper_connection",
    "delta_streams": "attn_hyper_connection",
    "mlp_streams": "mlp_hyper_connection",
    "final_streams": "hyper_connection_mixer",
}
_OF_STREAMS = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}
MODULES = {
    **{f"{m}.{key}": f"{stem}.{end}" for m, stem in _STREAMS.items() for key, end in _OF_STREAMS.items()},
    **{f"attn.indexer.{name}": "self_attn.indexer.index_qk_proj" for name in "qk"},
    **{f"attn.indexer.{name}_norm": f"self_attn.indexer.{name}_layernorm" for name in "qk"},
    **{f"ngrams.{name}": f"ple.{name}_proj" for name in ("key", "value")},
    **{f"ngrams.{name}_norm": f"ple.norm_{name}" for name in ("key", "query", "conv")},
    "ngrams.conv": "ple.conv1d",
    "ngrams.multipliers.weight": "ple.ple_embedding.layer_multipliers",
    "ngrams.offsets.weight": "ple.ple_embedding.ngram_heads_offsets",
    "ngrams.sizes.weight": "ple.ple_embedding.ngram_heads_vocab_sizes",
}
TABLE = "ple.ple_embedding.ngram_embedding"


def names(mlps: Naming, table: str = TABLE) -> Naming:
    modules = MODULES | {"ngrams.table": table}
    return qwen3_next.qwen3_5_names(mlps).having(modules, DepthwiseConv("ngrams.conv"), Digits())


def with_experts(model_type: str, stem: str, defaults: Mapping[str, Any]) -> Family:
    wrapper = replace(qwen3_next.WITH_VISION, model_type=model_type, architecture=f"{stem}ForConditionalGeneration")
    forms = itertools.product((llama.STACKED_EXPERTS, llama.SEPARATE_EXPERTS), (TABLE + ".shard_{head}", TABLE))
    return Family(
        f"{model_type}_text",
        f"{stem}ForCausalLM",
        defaults,
        (
            *RULES,
            qwen.EXPERTS,
            Key("moe_intermediate_size", "experts.expert.width"),
            qwen.SHARED_WIDTH,
            *flag("norm_topk_prob", "experts.router.renormalize"),
            Ngrams(),
        ),
        wrapper.with_wrapped(*itertools.starmap(names, forms)),
        FIXED,
        harmless=("seed", "num_mtp_layers", "mtp_layer_types"),  # The multipliers that a seed gives are stored.
        wrapper=wrapper,
    )


QWEN4_EXP = with_experts("qwen4_exp", "Qwen4Exp", DEFAULTS)
QWEN4_MOE = with_experts("qwen4_moe", "Qwen4Moe", DEFAULTS | INDEXER)

WITH_VISION = replace(qwen3_next.WITH_VISION, model_type="qwen4", architecture="Qwen4ForConditionalGeneration")
QWEN4 = Family(
    "qwen4_text",
    "Qwen4ForCausalLM",
    DEFAULTS | INDEXER | {"intermediate_size": 12288, "indexer_n_heads": 16},
    (*RULES, qwen3_next.DENSE_WIDTH),
    WITH_VISION.with_wrapped(names(llama.NAMES)),
    FIXED,
    wrapper=WITH_VISION,
)
