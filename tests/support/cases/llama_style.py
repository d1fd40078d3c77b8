"""Dense families that have Llama's gated MLP."""

from ..sizes import LLAMA, ORIGINAL

LAYER_NORMS = {key: value for key, value in LLAMA.items() if key != "rms_norm_eps"}
COHERE = LAYER_NORMS | {"logit_scale": 0.7}
STABLELM = LAYER_NORMS | {"partial_rotary_factor": 0.5}
YARN = ORIGINAL | {"rope_type": "yarn", "factor": 8.0}
WINDOWS = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
WARMING = YARN | {"rope_theta": 5000.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}

CASES = {
    "cohere": ("cohere", COHERE),
    "cohere-qk-norm": ("cohere", COHERE | {"use_qk_norm": True, "attention_bias": True}),
    "glm": ("glm", LLAMA | {"head_dim": 16}),
    "stablelm": ("stablelm", STABLELM | {"use_qkv_bias": True}),
    "stablelm-12b": ("stablelm", STABLELM | {"qk_layernorm": True, "use_parallel_residual": True}),
    "olmo": ("olmo", LAYER_NORMS | {"clip_qkv": 2.0}),
    "cohere2": ("cohere2", COHERE | WINDOWS),
    "exaone4": ("exaone4", LLAMA | WINDOWS),
    "glm4": ("glm4", LLAMA | {"head_dim": 16}),
    "ministral": ("ministral", LLAMA | WINDOWS | {"head_dim": 16}),
    "ministral3": ("ministral3", LLAMA | {"head_dim": 24, "rope_parameters": WARMING}),
    "olmo3": ("olmo3", LLAMA | WINDOWS | {"rope_theta": 5e5, "rope_scaling": YARN}),
    "smollm3": ("smollm3", LLAMA | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 11}),
}
