"""Dense families that have Llama's gated MLP."""

from ..sizes import LLAMA

LAYER_NORMS = {key: value for key, value in LLAMA.items() if key != "rms_norm_eps"}
COHERE = LAYER_NORMS | {"logit_scale": 0.7}
STABLELM = LAYER_NORMS | {"partial_rotary_factor": 0.5}

CASES = {
    "cohere": ("cohere", COHERE),
    "cohere-qk-norm": ("cohere", COHERE | {"use_qk_norm": True, "attention_bias": True}),
    "glm": ("glm", LLAMA | {"head_dim": 16}),
    "stablelm": ("stablelm", STABLELM | {"use_qkv_bias": True}),
    "stablelm-12b": ("stablelm", STABLELM | {"qk_layernorm": True, "use_parallel_residual": True}),
    "olmo": ("olmo", LAYER_NORMS | {"clip_qkv": 2.0}),
}
