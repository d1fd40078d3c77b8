"""MiniMax M2, and M3, which adds dense layers, a shared expert, and an indexer that picks blocks of keys."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.attention import Attention
from ..canonical.parts.experts import Experts
from ..canonical.parts.indexers import BlockIndexer
from ..canonical.parts.rope import Rope, rotary_share
from ..common.errors import UnsupportedError
from ..common.fields import Fields, count, integer, number
from . import deepseek, llama, mistral
from .base.family import Family
from .base.wrapper import BESIDE, WITHIN, Wrapper
from .rules import FULL, Activation, Draft, ExpertLayers, Key, MlpLayerTypes, OnlyWith, Requires, Rotary, Rule, changed
from .rules.experts import SIGMOID_SCORES, by_frequency
from .rules.keys import Written
from .rules.rope import rope_sections
from .rules.rope_scaling import SHARE
from .rules.window import flag_for_each_layer, layer_types

INDEXED = "indexed_attention"
SPARSE_CONFIG = "sparse_attention_config"
SPARSE_KEYS = {
    "index_n_heads": "sparse_num_index_heads",
    "index_head_dim": "sparse_index_dim",
    "index_block_size": "sparse_block_size",
    "index_topk_blocks": "sparse_topk_blocks",
    "index_local_blocks": "sparse_local_block",
}
"""transformers' keys, with those that MiniMax has for them in its `SPARSE_CONFIG`, which win."""


def with_rotary_share(fields: Fields) -> Fields:
    """M2's `rotary_dim` counts where no share is given."""
    is_given = any(each.raw(SHARE) is not None for each in (fields, *rope_sections(fields)))
    if is_given or (dims := fields.get("rotary_dim", count, None)) is None:
        return fields
    return changed(fields, {SHARE: rotary_share(dims, fields.get("head_dim", count, 128))})


def with_flat_sparse_keys(fields: Fields) -> Fields:
    sparse = fields.section(SPARSE_CONFIG)
    return changed(fields, {flat: sparse.raw(own) for flat, own in SPARSE_KEYS.items() if own in sparse})


class IndexedLayers:
    SIZES = (
        Key("index_head_dim", "block_indexer.head_dim"),
        Key("index_block_size", "block_indexer.block"),
        Key("index_topk_blocks", "block_indexer.picks"),
        Key("index_local_blocks", "block_indexer.local_blocks", integer),
    )
    ONLY_FORM = (Requires("sparse_score_type", "max", written=True), Requires("sparse_init_block", 0, written=True))

    def read(self, fields: Fields, draft: Draft) -> None:
        sparse, layers = fields.section(SPARSE_CONFIG), draft["layers"]
        types = layer_types(fields, layers, INDEXED, FULL)
        listed = flag_for_each_layer(sparse, "sparse_attention_freq", layers) or [False] * layers
        indexed = [kind == INDEXED for kind in types] if types else listed
        draft["attention.indexer"] = lambda layer: indexed[layer]
        for key in self.SIZES:
            key.read(fields, draft)
        for rule in self.ONLY_FORM:
            rule.read(sparse, draft)
        if fields.get("index_n_heads", count) != draft["attention.kv_heads"] and any(indexed):
            raise UnsupportedError(f"{fields.origin}: the indexer must have a head for each kv head.")

    def write(self, config: Config) -> Mapping[str, Any]:
        indexed = [int(layer.attention.indexer is not None) for layer in config.layers]
        values: dict[str, Any] = {"layer_types": [INDEXED if each else FULL for each in indexed]}
        if any(indexed):
            values |= {"index_n_heads": config.first(Attention).kv_heads}
            values |= OnlyWith(BlockIndexer, self.SIZES).write(config)
            values[SPARSE_CONFIG] = {
                "use_sparse_attention": True,
                **dict.fromkeys(("sparse_attention_freq", "sparse_disable_index_value"), indexed),
                **{own: values[flat] for flat, own in SPARSE_KEYS.items()},
                **OnlyWith(BlockIndexer, self.ONLY_FORM).write(config),
            }
        return values


RULES: tuple[Rule, ...] = (
    *llama.SIZES,
    *llama.HEADS,
    llama.RMS_NORM,
    Rotary(partial=True),
    Written("rotary_dim", lambda config: config.first(Rope).dims),  # MiniMax's code and servers go by this key.
    ExpertLayers(("num_local_experts",)),
    # transformers ignores these, and MiniMax's code does not.
    Requires("scoring_func", "sigmoid", written=True),
    Requires("use_routing_bias", True, written=True),
    Requires("use_qk_norm", True, written=True),
)
DEFAULTS = llama.DEFAULTS | {"vocab_size": 200064, "head_dim": 128, "rope_theta": 5e6}
MOE = "block_sparse_moe"
PUBLISHED = mistral.EXPERT_NAMES.having(
    {
        "mlp.selection.bias": f"{MOE}.e_score_correction_bias",
        **llama.shared_expert(f"{MOE}.shared_experts"),
        **{f"attn.indexer.{name}": f"self_attn.index_{name}_proj" for name in "qk"},
        **{f"attn.indexer.{name}_norm": f"self_attn.index_{name}_norm" for name in "qk"},
    }
)
DRAFTING = r"(language_model\.)?(model\.)?mtp\."

MINIMAX_M2 = Family(
    "minimax_m2",
    "MiniMaxM2ForCausalLM",
    DEFAULTS
    | {"hidden_size": 3072, "intermediate_size": 1536, "num_hidden_layers": 62, "max_position_embeddings": 196608}
    | {"num_attention_heads": 48, "num_key_value_heads": 8, "num_local_experts": 256, "num_experts_per_tok": 8},
    (
        *RULES,
        Key("intermediate_size", "mlp.width"),
        Activation("hidden_act"),
        Requires("qk_norm_type", "per_layer", written=True),
        Requires("shared_intermediate_size", 0),
        Requires("sliding_window", None),
    ),
    [PUBLISHED, llama.STACKED_EXPERTS.having({"mlp.selection.bias": "mlp.e_score_correction_bias"})],
    SIGMOID_SCORES | {"attention.qk_norm": True, "attention.qk_norm_span": "all"},
    upgrade=with_rotary_share,
    ships_code=True,
    harmless=["router_jitter_noise"],
    synonyms={"num_experts": "num_local_experts"},
)

IN_MEMORY = {
    **llama.FUSED_MLP,
    **dict.fromkeys(("mlp.shared.gate", "mlp.shared.up"), "mlp.shared_experts.gate_up_proj"),
    **{f"attn.indexer.{name}": f"self_attn.indexer.{name}_proj" for name in "qk"},
    **{f"attn.indexer.{name}_norm": f"self_attn.indexer.{name}_norm" for name in "qk"},
}
"""transformers loads the language model alone only under these names."""
M3_NAMES = [*(names.having(IN_MEMORY) for names in reversed(deepseek.EXPERT_NAMES)), PUBLISHED]
TOWERS = r"(model\.)?(vision_tower|multi_modal_projector|patch_merge_mlp)\."
WITH_VISION = Wrapper("minimax_m3_vl", "MiniMaxM3SparseForConditionalGeneration", (BESIDE, WITHIN), TOWERS)
MINIMAX_M3 = Family(
    "minimax_m3_vl_text",
    "MiniMaxM3VLForCausalLM",
    DEFAULTS
    | {"hidden_size": 6144, "num_hidden_layers": 60, "max_position_embeddings": 524288, "swiglu_limit": 7.0}
    | {"num_attention_heads": 64, "num_key_value_heads": 4, "num_local_experts": 128, "num_experts_per_tok": 4}
    | {"intermediate_size": 3072, "dense_intermediate_size": 12288, "shared_intermediate_size": 3072}
    | {"index_n_heads": 4, "index_head_dim": 128, "index_block_size": 128, "index_topk_blocks": 16}
    | {"index_local_blocks": 1, "routed_scaling_factor": 2.0},
    (
        *RULES,
        IndexedLayers(),
        Key("dense_intermediate_size", "mlp.width"),
        Key("swiglu_limit", "mlp.limit", number),
        OnlyWith(
            Experts,
            (
                Key("intermediate_size", "experts.expert.width"),
                Key("shared_intermediate_size", "experts.shared.width"),
                Key("routed_scaling_factor", "experts.router.scale", number),
            ),
        ),
        MlpLayerTypes(by_frequency(dense=0)),
        Requires("swiglu_alpha", 1.702, written=True),
        Requires("qk_norm_type", "per_head", written=True),
        Requires("use_gemma_norm", True, written=True),
        Requires("attention_output_gate", False),
    ),
    WITH_VISION.with_wrapped(*(replace(names, left_out=DRAFTING) for names in M3_NAMES)),
    SIGMOID_SCORES
    | {"norm.offset": True, "attention.qk_norm": True, "mlp.activation": "quick-gelu", "mlp.up_offset": 1.0},
    aliases=["minimax_m3", "MiniMaxM3ForCausalLM", "MiniMaxM3SparseForCausalLM"],
    upgrade=with_flat_sparse_keys,
    harmless=["router_jitter_noise", "hidden_act", "rotary_dim"],  # transformers reads neither of the last two.
    synonyms=MINIMAX_M2.synonyms,
    wrapper=WITH_VISION,
)
