"""K-EXAONE: EXAONE 4's attention in Llama's layer, and DeepSeek V3's experts."""

from __future__ import annotations

from dataclasses import replace

from . import deepseek, exaone4
from .base.family import Family
from .rules import MlpLayerTypes, SharedExperts, dense_first, grouped_sigmoid_routing

PUBLISHED = [names.having({"mlp.selection.bias": "mlp.e_score_correction_bias"}) for names in deepseek.EXPERT_NAMES]

EXAONE_MOE = Family(
    "exaone_moe",
    "ExaoneMoeForCausalLM",
    {**exaone4.EXAONE4.defaults, "first_k_dense_replace": 1}
    | {"num_experts": 64, "num_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 1024}
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5, "norm_topk_prob": True},
    (
        *exaone4.EXAONE4.rules,
        grouped_sigmoid_routing(count="num_experts"),
        SharedExperts("num_shared_experts"),
        MlpLayerTypes(dense_first),
    ),
    [replace(names, left_out=r"mtp\.") for names in (*PUBLISHED, *deepseek.EXPERT_NAMES)],
    {"attention.qk_norm": True},
    aliases=["ExaoneMoEForCausalLM"],
)
