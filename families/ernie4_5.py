"""ERNIE 4.5, dense and with experts. Its rope turns neighbouring rows together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..canonical.config import Config
from ..common.fields import Fields, count, integer
from . import llama
from .base.family import Family
from .naming.steps import InterleaveRope, OneRow
from .rules import ALL_BIASES, Draft, ExpertLayers, Key, Requires, SharedExperts, flag


class RangeOfLayers:
    """Every n-th layer from a first to a last has the experts. It follows the rule that counts them."""

    def read(self, fields: Fields, draft: Draft) -> None:
        first, step = fields.get("moe_layer_start_index", integer), fields.get("moe_layer_interval", count)
        last = (
            draft["layers"] if fields.raw("moe_layer_end_index") == -1 else fields.get("moe_layer_end_index", integer)
        )
        total = draft["experts.count"]
        draft["experts.count"] = lambda layer: total if first <= layer <= last and (layer + 1) % step == 0 else None

    def write(self, config: Config) -> Mapping[str, Any]:
        sparse = [index for index, layer in enumerate(config.layers) if layer.experts] or [0]
        step = sparse[1] - sparse[0] if len(sparse) > 1 else 1
        return {"moe_layer_start_index": sparse[0], "moe_layer_end_index": sparse[-1], "moe_layer_interval": step}


DEFAULTS = llama.DEFAULTS | {"vocab_size": 103424, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
DEFAULTS |= {"rope_theta": 5e5, "tie_word_embeddings": True}

ERNIE = Family(
    "ernie4_5",
    "Ernie4_5ForCausalLM",
    DEFAULTS
    | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 18, "num_attention_heads": 16}
    | {"num_key_value_heads": 2, "head_dim": 128},
    (*llama.DECODER, *flag("use_bias", *ALL_BIASES)),
    [llama.NAMES.having({}, InterleaveRope())],
    ships_code=True,
)

EXPERT_NAMES = [
    replace(names, left_out=r"(model\.)?mtp_").having(
        {"mlp.selection.bias": f"{holder}.moe_statics.e_score_correction_bias"}
        | llama.shared_expert("mlp.shared_experts"),
        InterleaveRope(),
        OneRow("mlp.selection"),
    )
    for holder in ("mlp", "mlp.gate")
    for names in (llama.SEPARATE_EXPERTS, llama.STACKED_EXPERTS)
]

ERNIE_MOE = Family(
    "ernie4_5_moe",
    "Ernie4_5_MoeForCausalLM",
    DEFAULTS
    | {"hidden_size": 2560, "intermediate_size": 12288, "num_hidden_layers": 28, "num_attention_heads": 20}
    | {"num_key_value_heads": 4, "moe_num_experts": 64, "moe_k": 6, "moe_intermediate_size": 1536}
    | {"moe_num_shared_experts": 2, "moe_layer_start_index": 1, "moe_layer_end_index": -1, "moe_layer_interval": 1},
    (
        *llama.DECODER,
        Requires("use_bias", False),
        ExpertLayers(("moe_num_experts",), "moe_k"),
        Key("moe_intermediate_size", "experts.expert.width"),
        SharedExperts("moe_num_shared_experts", optional=True),
        RangeOfLayers(),
        Requires("moe_norm_min", 1e-12),
    ),
    EXPERT_NAMES,
    {"experts.router.selection_bias": True},
    ships_code=True,
    harmless=["num_mtp_layers"],
    synonyms={
        "num_experts": "moe_num_experts",
        "num_experts_per_tok": "moe_k",
        "num_mtp_layers": "num_nextn_predict_layers",
    },
)
