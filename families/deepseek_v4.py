"""DeepSeek V4: attention over a window and over summaries, several residual streams, and experts in every layer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.compressed_attention import CompressedAttention, Compressor
from ..canonical.parts.experts import Router
from ..canonical.parts.indexers import Indexer
from ..canonical.parts.rope import Rope, YarnScaling, rotary_share
from ..common.errors import InputError
from ..common.fields import Fields, count, integer, list_of, number
from . import deepseek, llama
from .base.family import Family
from .deepseek_sparse import INDEXER
from .naming import Naming
from .naming.steps import WholeNumbers
from .rules import SLIDING, Activation, Draft, ExpertLayers, Key, OnlyWith, Requires, Rotary, changed, sizes
from .rules.rope import rope_sections, scaling_section
from .rules.rope_scaling import SHARE, write_scaling
from .rules.window import word_for_each_layer

SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
BY_RATIO = {0: SLIDING, 4: SPARSE, 128: HEAVY}
"""DeepSeek's configs give each layer's ratio, and those of transformers its kind."""
BY_TOKEN, BY_SCORE = "hash_moe", "moe"


class Compressors:
    """Each layer's kind. Those with a compressor have a rope of their own, which alone is scaled."""

    def read(self, fields: Fields, draft: Draft) -> None:
        kinds, rates = self._kinds(fields, draft["layers"]), fields.section("compress_rates")
        compressors = {
            SPARSE: Compressor(fields.get("compress_rate_csa", count, rates.get(SPARSE, count, 4)), overlaps=True),
            HEAVY: Compressor(fields.get("compress_rate_hca", count, rates.get(HEAVY, count, 128))),
        }
        plain, scaled = self._ropes(fields, draft)
        draft["compressed.compressor"] = lambda layer: compressors.get(kinds[layer])
        draft["compressed.indexer"] = lambda layer: kinds[layer] == SPARSE
        draft["compressed.rope"] = lambda layer: plain if kinds[layer] == SLIDING else scaled

    def _kinds(self, fields: Fields, layers: int) -> list[str]:
        if listed := word_for_each_layer(fields, "layer_types", layers, *BY_RATIO.values()):
            return listed
        ratios = fields.get("compress_ratios", list_of(integer), None)
        if ratios is None:
            return [SPARSE if layer > 2 and layer % 2 else HEAVY for layer in range(layers)]
        if len(ratios) < layers or not set(ratios) <= set(BY_RATIO):
            raise InputError(
                f"{fields.origin}: compress_ratios must say 0, 4 or 128 for each of the {layers} layers. "
                "Correct it, or override it with --set."
            )
        return [BY_RATIO[ratio] for ratio in ratios]

    def _ropes(self, fields: Fields, draft: Draft) -> tuple[Rope, Rope]:
        head_dim, by_kind = draft["compressed.head_dim"], fields.section("rope_parameters")
        dims = fields.get("qk_rope_head_dim", count, head_dim // 8)
        fields = changed(fields, {SHARE: fields.get(SHARE, number, rotary_share(dims, head_dim))})
        if "main" in by_kind and "compress" in by_kind:
            plain, scaled = [by_kind.section("main")], [by_kind.section("compress")]
        else:
            plain = [Fields({}, fields.origin)]
            stated = scaling_section(rope_sections(fields))
            magnitude = {"attention_factor": stated.raw("attention_factor") or 1} if stated.raw("factor") else {}
            scaled = [changed(stated, {"rope_theta": None} | magnitude)]
        rotary = Rotary(partial=True)
        return (
            rotary.rope(fields, plain, "rope_theta", draft, head_dim),
            rotary.rope(fields, scaled, "compress_rope_theta", draft, head_dim),
        )

    def write(self, config: Config) -> Mapping[str, Any]:
        ops = [layer.first(CompressedAttention) for layer in config.layers]
        kinds = [SLIDING if not op.compressor else SPARSE if op.indexer else HEAVY for op in ops]
        ratios = [op.compressor.ratio if op.compressor else 0 for op in ops]
        plain = next((op for op in ops if not op.compressor), ops[0]).rope
        scaled = next((op for op in ops if op.compressor), ops[0]).rope
        scaling = write_scaling(scaled.scaling, config.context)
        if scaling and isinstance(scaled.scaling, YarnScaling):
            scaling |= {"type": "yarn", "attention_factor": scaled.scaling.magnitude}
        return {
            "layer_types": kinds,
            "compress_ratios": ratios,
            "compress_rates": {SPARSE: 4, HEAVY: 128} | {k: r for k, r in zip(kinds, ratios, strict=True) if r},
            "qk_rope_head_dim": plain.dims,
            SHARE: rotary_share(plain.dims, ops[0].head_dim),
            "rope_theta": plain.theta,
            "compress_rope_theta": scaled.theta,
            "rope_scaling": scaling,
        }


class HashLayers:
    """The first layers pick their experts by the token's id, and the others by score and bias."""

    def read(self, fields: Fields, draft: Draft) -> None:
        layers, first = draft["layers"], fields.get("num_hash_layers", integer, 3)
        kinds = word_for_each_layer(fields, "mlp_layer_types", layers, BY_TOKEN, BY_SCORE)
        by_token = [kind == BY_TOKEN for kind in kinds] if kinds else [layer < first for layer in range(layers)]
        rows = draft["embedding.vocab_size"]
        draft["experts.router.table_rows"] = lambda layer: rows if by_token[layer] else None
        draft["experts.router.selection_bias"] = lambda layer: not by_token[layer]

    def write(self, config: Config) -> Mapping[str, Any]:
        kinds = [BY_TOKEN if layer.first(Router).table_rows else BY_SCORE for layer in config.layers]
        return {"mlp_layer_types": kinds, "num_hash_layers": kinds.count(BY_TOKEN)}


def streams(module: str, stem: str) -> dict[str, str]:
    keys = (f"{module}.weight", f"{module}.bias", f"{module}.scales.weight")
    return {key: stem + end for key, end in zip(keys, ("fn", "base", "scale"), strict=True)}


def compressor(module: str, stem: str, *names: str) -> dict[str, str]:
    keys = ("kv", "gate", "offsets.weight", "norm")
    return {f"{module}.{key}": f"{stem}.{name}" for key, name in zip(keys, names, strict=True)}


MATRICES = {"gate": "w1", "up": "w3", "down": "w2"}
PUBLISHED = Naming(
    {
        "embed": "embed",
        **streams("attn_streams", "hc_attn_"),
        "attn_norm": "attn_norm",
        "attn.q_down": "attn.wq_a",
        "attn.q_latent_norm": "attn.q_norm",
        "attn.q_up": "attn.wq_b",
        "attn.kv": "attn.wkv",
        "attn.kv_norm": "attn.kv_norm",
        **compressor("attn.compressor", "attn.compressor", "wkv", "wgate", "ape", "norm"),
        "attn.indexer.q": "attn.indexer.wq_b",
        "attn.indexer.head_weights": "attn.indexer.weights_proj",
        **compressor("attn.indexer.compressor", "attn.indexer.compressor", "wkv", "wgate", "ape", "norm"),
        "attn.sinks.weight": "attn.attn_sink",
        "attn.o_down": "attn.wo_a",
        "attn.o": "attn.wo_b",
        **streams("mlp_streams", "hc_ffn_"),
        "mlp_norm": "ffn_norm",
        "mlp.router": "ffn.gate",
        "mlp.selection.bias": "ffn.gate.bias",
        "mlp.choices.weight": "ffn.gate.tid2eid",
        **{f"mlp.experts.{name}": f"ffn.experts.{{expert}}.{stored}" for name, stored in MATRICES.items()},
        **{f"mlp.shared.{name}": f"ffn.shared_experts.{stored}" for name, stored in MATRICES.items()},
        **streams("final_streams", "hc_head_"),
        "final_norm": "norm",
        "head": "head",
    },
    base="",
    steps=[WholeNumbers()],
    left_out=r"(model\.)?mtp\.",
)
SAVED = replace(
    PUBLISHED.having({"embed": "embed_tokens", "attn.kv_norm": "attn.norm"} | streams("final_streams", "hc_head.hc_")),
    base="model.",
)
"""As `save_pretrained` leaves it, halfway back to the published names."""
OF_A_COMPRESSOR = ("kv_proj", "gate_proj", "position_bias", "kv_norm")
IN_MEMORY = {
    **streams("attn_streams", "attn_hc."),
    "attn.q_down": "self_attn.q_a_proj",
    "attn.q_latent_norm": "self_attn.q_a_norm",
    "attn.q_up": "self_attn.q_b_proj",
    "attn.kv": "self_attn.kv_proj",
    "attn.kv_norm": "self_attn.kv_norm",
    **compressor("attn.compressor", "self_attn.compressor", *OF_A_COMPRESSOR),
    "attn.indexer.q": "self_attn.compressor.indexer.q_b_proj",
    "attn.indexer.head_weights": "self_attn.compressor.indexer.scorer.weights_proj",
    **compressor("attn.indexer.compressor", "self_attn.compressor.indexer", *OF_A_COMPRESSOR),
    "attn.sinks.weight": "self_attn.sinks",
    "attn.o_down": "self_attn.o_a_proj",
    "attn.o": "self_attn.o_b_proj",
    **streams("mlp_streams", "ffn_hc."),
    "mlp.choices.weight": "mlp.gate.tid2eid",
    **streams("final_streams", "hc_head.hc_"),
}
"""As transformers holds it, and as trainers therefore save it."""

DEEPSEEK_V4 = Family(
    "deepseek_v4",
    "DeepseekV4ForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 129280, "num_hidden_layers": 43, "num_attention_heads": 64, "max_position_embeddings": 1048576}
    | {"head_dim": 512, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128}
    | {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512, "compress_rope_theta": 1.6e5}
    | {"n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048}
    | {"routed_scaling_factor": 1.5, "swiglu_limit": 10.0, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6},
    (
        *sizes("hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings", "compressed"),
        llama.RMS_NORM,
        Key("head_dim", "compressed.head_dim"),
        Key("q_lora_rank", "compressed.q_rank"),
        Key("o_groups", "compressed.out_groups"),
        Key("o_lora_rank", "compressed.out_rank"),
        Key("sliding_window", "compressed.window"),
        Compressors(),
        OnlyWith(Indexer, INDEXER),
        Key("hc_mult", "streams.count"),
        Key("hc_sinkhorn_iters", "streams.rounds"),
        Key("hc_eps", "streams.eps", number),
        Key("rms_norm_eps", "streams.norm_eps", number),
        Activation("hidden_act"),
        Key("moe_intermediate_size", "mlp.width"),
        Key("swiglu_limit", "mlp.limit", number),
        ExpertLayers(("n_routed_experts",)),
        Key("routed_scaling_factor", "experts.router.scale", number),
        HashLayers(),
        Requires("scoring_func", "sqrtsoftplus", written=True),
        Requires("mlp_bias", False),
        # transformers ignores these, and servers do not.
        Requires("topk_method", "noaux_tc", written=True),
        Requires("num_key_value_heads", 1, written=True),
        Requires("n_shared_experts", 1, written=True),
        Requires("norm_topk_prob", True, written=True),
        Requires("attention_bias", False),
    ),
    [
        PUBLISHED,
        SAVED,
        *(
            replace(names.having(IN_MEMORY, WholeNumbers()), left_out=PUBLISHED.left_out)
            for names in deepseek.EXPERT_NAMES
        ),
    ],
    {"mixer": CompressedAttention, "wiring.streams": True, "head.streams": True}
    | {"experts.shared": True, "experts.router.score": "sqrt-softplus"},
    aliases=["deepseek_ref"],
    harmless=["num_nextn_predict_layers", "router_jitter_noise"],
    synonyms={"num_local_experts": "n_routed_experts", "intermediate_size": "moe_intermediate_size"},
)
