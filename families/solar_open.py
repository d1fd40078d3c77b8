"""Solar Open: Llama's attention, and DeepSeek V3's experts in every layer."""

from __future__ import annotations

from . import deepseek, llama
from .base.family import Family
from .rules import Activation, Requires, Rotary, SharedExperts, flag, grouped_sigmoid_routing

SOLAR_OPEN = Family(
    "solar_open",
    "SolarOpenForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 196608, "num_hidden_layers": 48, "num_attention_heads": 64, "num_key_value_heads": 8}
    | {"head_dim": 128, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    | {"n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 1280}
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0, "norm_topk_prob": True},
    (
        *llama.SIZES,
        *llama.HEADS,
        llama.RMS_NORM,
        Activation("hidden_act"),
        Rotary(),
        *flag("attention_bias", "attention.qkv_bias"),
        grouped_sigmoid_routing(SharedExperts()),
        Requires("first_k_dense_replace", 0, written=True),
    ),
    deepseek.EXPERT_NAMES,
    ships_code=True,
    synonyms={"num_local_experts": "n_routed_experts"},
)
