"""How each case of `support.models` fares in llama.cpp."""

from .models import CASES, MORE_CASES, tiny

USUAL_SCALE = {"query_pre_attn_scalar": 24}
ONE_EPSILON = {"rms_norm_eps": 1e-6}
SQUARE_STATE = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
PLAIN_MAMBA = {"mlp_bias": False, "use_bias": False, "use_conv_bias": True, "time_step_limit": [0.0, float("inf")]}
NARROW = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
DEEP = NARROW | {"num_hidden_layers": 64}
"""llama.cpp knows some of the largest models by their number of layers."""

CHANGES = {
    "gemma2": USUAL_SCALE,
    "gemma3": USUAL_SCALE,
    "deepseek-v2-lite": ONE_EPSILON,
    "deepseek-v3": ONE_EPSILON,
    "deepseek-v3-plain-queries": ONE_EPSILON | {"attention_bias": False},
    "deepseek-v3.2": ONE_EPSILON,
    "glm-5": ONE_EPSILON,
    "deepseek-v4": {"compress_rate_hca": 128, "max_position_embeddings": 512},
    "minimax-m3": {"swiglu_limit": 7.0},
    "glm-4.7-flash": ONE_EPSILON | {"first_k_dense_replace": 1},
    **dict.fromkeys(("youtu", "minicpm3"), ONE_EPSILON),
    "nemotron-h": {"ssm_state_size": 10},
    "nemotron-h-experts": PLAIN_MAMBA | {"ssm_state_size": 10, "hybrid_override_pattern": "ME*E"},
    "nemotron": {"head_dim": 16},
    "granite4-hybrid": {"mamba_d_state": 8, "mamba_n_groups": 1},
    "qwen3-next": SQUARE_STATE | {"mlp_only_layers": [], "attention_bias": False},
    "qwen3.5": SQUARE_STATE,
    "qwen3.5-moe": SQUARE_STATE,
    "qwen4-exp": SQUARE_STATE | ONE_EPSILON,
    "lfm2": {"conv_bias": False},
    "cohere-qk-norm": DEEP | {"attention_bias": False},
    "exaone4": DEEP | {"layer_types": (["sliding_attention"] * 3 + ["full_attention"]) * 16},
    "smollm3": {"num_hidden_layers": 5, "no_rope_layer_interval": 4, "use_sliding_window": False},
    "olmoe": {"num_key_value_heads": 12},
    "gpt-oss": {"swiglu_limit": 7.0},
    "llama4": {"num_hidden_layers": 4, "no_rope_layer_interval": 4}
    | {"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1},
}
"""What makes a case like the published models, where llama.cpp takes no others."""
REFUSED = {
    "opt": "relu",
    "opt-350m": "post-norm",
    "gpt1": "post-norm",
    "olmo2-biases": "output-bias",
    "deepseek-v2": "groups-by-best-expert",
    "falcon-rw": "scaled-alibi",
    "gpt-bigcode-all-heads": "attention-scale",
    "persimmon": "qk-norm",
    "phimoe": "sparse-mixer",
    "phimoe-longrope": "sparse-mixer",
    "qwen4": "always has .*experts",
    "qwen4-moe": "unnormalized-experts",
}
"""With what the refusal names."""
LATER = ("deepseek-v3.2", "glm-5", "deepseek-v4", "minimax-m3", "qwen4-exp")
"""Only a later llama.cpp than the pinned one computes these."""
UNKNOWN = ("mellum", "cohere2-moe")
"""The pinned one does not even load these."""
ALL = {name: case for name, case in (CASES | MORE_CASES).items() if name not in (*LATER, *UNKNOWN)}


def for_llama_cpp(case, **changes):
    return tiny(case, **CHANGES.get(case, {}) | changes)
