"""GLM-4-9B, and GLM-4-0414, which adds norms on the outputs.

GLM-4.5 has DeepSeek V3's experts, and GLM-4.7-Flash its attention too.
"""

from __future__ import annotations

from dataclasses import replace

from . import deepseek, llama
from .base.family import Family
from .naming.steps import InterleaveRope
from .rules import (
    DenseLayersFirst,
    MlpLayerTypes,
    Requires,
    Rotary,
    Rule,
    SharedExperts,
    dense_first,
    flag,
    grouped_sigmoid_routing,
)
from .rules.rope_scaling import SHARE

RULES: tuple[Rule, ...] = (
    *llama.ALL_BUT_ROPE,
    Rotary(partial=True),
    *flag("attention_bias", "attention.qkv_bias"),
)
DEFAULTS = llama.DEFAULTS | {"vocab_size": 151552, "max_position_embeddings": 131072, SHARE: 0.5}
NAMES = llama.NAMES.having(
    llama.FUSED_MLP | {"attn_out_norm": "post_self_attn_layernorm", "mlp_out_norm": "post_mlp_layernorm"},
    InterleaveRope(),
)

GLM = Family(
    "glm",
    "GlmForCausalLM",
    DEFAULTS
    | {"intermediate_size": 13696, "num_hidden_layers": 40, "num_key_value_heads": 2, "head_dim": 128}
    | {"rms_norm_eps": 1.5625e-07, "attention_bias": True},
    RULES,
    [NAMES],
)

GLM4 = replace(GLM, model_type="glm4", architecture="Glm4ForCausalLM", fixed={"wiring.output_norms": True})

GLM4_MOE = Family(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    DEFAULTS
    | {"intermediate_size": 10944, "num_hidden_layers": 46, "num_attention_heads": 96, "num_key_value_heads": 8}
    | {"n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 1408}
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0, "norm_topk_prob": True}
    | {"first_k_dense_replace": 1, "rms_norm_eps": 1e-5},
    (*RULES, *flag("use_qk_norm", "attention.qk_norm"), grouped_sigmoid_routing(SharedExperts()), DenseLayersFirst()),
    [replace(names, adapt=deepseek.without_drafting_layer) for names in deepseek.EXPERT_NAMES],
    harmless=["num_mtp_layers"],
    synonyms={"num_local_experts": "n_routed_experts"},
)

GLM4_MOE_LITE = Family(
    "glm4_moe_lite",
    "Glm4MoeLiteForCausalLM",
    deepseek.LATENT_DEFAULTS
    | {"vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240, "num_hidden_layers": 47}
    | {"num_attention_heads": 20, "num_key_value_heads": 20, "max_position_embeddings": 202752, "rms_norm_eps": 1e-5}
    | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "first_k_dense_replace": 1}
    | {"n_routed_experts": 64, "n_shared_experts": 1, "num_experts_per_tok": 4, "moe_intermediate_size": 1536}
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8, "norm_topk_prob": True},
    (
        *deepseek.DECODER,
        Requires("rope_interleave", True),
        grouped_sigmoid_routing(SharedExperts()),
        MlpLayerTypes(dense_first),
    ),
    [replace(names, adapt=deepseek.without_drafting_layer) for names in deepseek.NAMES],
    deepseek.FIXED,
    synonyms={"num_local_experts": "n_routed_experts", "head_dim": "qk_rope_head_dim"},
)
