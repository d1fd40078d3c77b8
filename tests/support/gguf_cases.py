"""How each case of `support.models` fares in llama.cpp."""

from .models import CASES, MORE_CASES, tiny

USUAL_SCALE = {"query_pre_attn_scalar": 24}
CHANGES = {
    "gemma2": USUAL_SCALE,
    "gemma3": USUAL_SCALE,
    "deepseek-v3": {"rms_norm_eps": 1e-6},
    "deepseek-v3-plain-queries": {"rms_norm_eps": 1e-6, "attention_bias": False},
    "nemotron-h": {"ssm_state_size": 10},
    "nemotron-h-experts": {
        "ssm_state_size": 10,
        "hybrid_override_pattern": "ME*E",
        "mlp_bias": False,
        "use_bias": False,
        "use_conv_bias": True,
        "time_step_limit": [0.0, float("inf")],
    },
}
"""What makes a case like the published models, where llama.cpp takes no others."""
REFUSED = {
    "opt": "relu",
    "opt-350m": "post-norm",
    "gpt1": "post-norm",
    "olmo2-biases": "output-bias",
}
"""With what the refusal names."""
ALL = CASES | MORE_CASES


def for_llama_cpp(case, **changes):
    return tiny(case, **CHANGES.get(case, {}) | changes)
