"""AFMoE (Arcee's Trinity): gated attention, norms on both sides of each sublayer, and rope only in the windows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..canonical.config import Config
from ..common.fields import Fields, boolean, number
from . import llama
from .base.family import Family
from .rules import DenseLayersFirst, Draft, ExpertLayers, Key, Requires, SharedExperts, Window, all_but_every
from .rules.experts import SIGMOID_SCORES
from .rules.rope_by_layer import RopeInWindowsOnly


class ScaledEmbeddings:
    def read(self, fields: Fields, draft: Draft) -> None:
        if fields.get("mup_enabled", boolean, False):
            draft["embedding.scale"] = draft["hidden_size"] ** 0.5

    def write(self, config: Config) -> Mapping[str, Any]:
        return {"mup_enabled": config.embedding.scale != 1}


MODULES = llama.shared_expert("mlp.shared_experts") | {
    "attn.gate": "self_attn.gate_proj",
    "attn_out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_mlp_layernorm",
    "mlp_out_norm": "post_mlp_layernorm",
    "mlp.router": "mlp.router.gate",
    "mlp.selection.bias": "mlp.expert_bias",
}

AFMOE = Family(
    "afmoe",
    "AfmoeForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 200192, "hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16}
    | {"head_dim": 128, "max_position_embeddings": 16384, "rms_norm_eps": 1e-5, "sliding_window": 1024}
    | {"num_experts": 64, "num_experts_per_tok": 6, "num_shared_experts": 2, "moe_intermediate_size": 1408}
    | {"num_dense_layers": 1, "route_scale": 1.0},
    (
        *llama.DECODER,
        Requires("attention_bias", False),
        RopeInWindowsOnly(Window(all_but_every(4, "global_attn_every_n_layers"))),
        ScaledEmbeddings(),
        ExpertLayers(("num_experts",)),
        Key("moe_intermediate_size", "experts.expert.width"),
        Key("route_scale", "experts.router.scale", number),
        Requires("score_func", "sigmoid", written=True),
        Requires("route_norm", True, written=True),
        Requires("n_group", 1, written=True),
        SharedExperts("num_shared_experts"),
        DenseLayersFirst("num_dense_layers"),
    ),
    [names.having(MODULES) for names in (llama.SEPARATE_EXPERTS, llama.STACKED_EXPERTS)],
    SIGMOID_SCORES | {"attention.qk_norm": True, "attention.gated": True, "wiring.output_norms": True},
    ships_code=True,
)
