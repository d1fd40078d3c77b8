from ..sizes import LLAMA, LLAMA3, LONGROPE, ORIGINAL
from .deepseek import EXPERTS, LATENT

HEADS = LLAMA | {"head_dim": 24}
WINDOWS = HEADS | {"num_hidden_layers": 4, "sliding_window": 11}
MIXTURE = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
ALPHA = {"rope_scaling": {"rope_type": "dynamic", "alpha": 20.0, "factor": 1.0}}
MELLUM = {key: value for key, value in (WINDOWS | MIXTURE).items() if key != "rope_theta"}
MELLUM["layer_types"] = ["sliding_attention", "full_attention"] * 2
MELLUM["rope_parameters"] = {
    "full_attention": ORIGINAL | {"rope_type": "yarn", "factor": 8.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
COHERE = WINDOWS | {"num_experts": 6, "num_experts_per_tok": 3, "num_shared_experts": 2, "intermediate_size": 64}
COHERE |= {"first_k_dense_replace": 1, "prefix_dense_intermediate_size": 96, "sliding_window_pattern": 2}
COHERE |= {"expert_selection_fn": "sigmoid", "norm_topk_prob": False, "rms_norm_eps": 1e-4, "logit_scale": 0.5}
FACTORS = {key: LONGROPE[key][:5] for key in ("short_factor", "long_factor")}
FACTORS |= {"rope_type": "longrope", "original_max_position_embeddings": 512, "factor": 1.0}

CASES = {
    "seed-oss": ("seed_oss", HEADS),
    "internlm3": ("internlm3", HEADS),
    "apertus": ("apertus", LLAMA | {"rope_scaling": LLAMA3}),
    "jais2": ("jais2", LLAMA | {"num_key_value_heads": 12}),
    "ernie4.5": ("ernie4_5", HEADS),
    "ernie4.5-moe": ("ernie4_5_moe", LLAMA | {"moe_num_experts": 6, "moe_k": 3, "moe_intermediate_size": 64}),
    "glm-4.7-flash": ("glm4_moe_lite", LLAMA | LATENT | EXPERTS),
    "solar-open": ("solar_open", HEADS | EXPERTS),
    "youtu": ("youtu", LLAMA | LATENT),
    "minicpm3": (
        "minicpm3",
        LLAMA | LATENT | {"max_position_embeddings": 512, "rope_scaling": FACTORS},
    ),
    "granitemoe-shared": ("granitemoeshared", LLAMA | {"shared_intermediate_size": 64, "attention_multiplier": 0.2}),
    "exaone-moe": ("exaone_moe", WINDOWS | MIXTURE | {"num_shared_experts": 2, "n_group": 3, "topk_group": 2}),
    "afmoe": ("afmoe", WINDOWS | MIXTURE | {"mup_enabled": True, "route_scale": 2.5}),
    "mellum": ("mellum", MELLUM),
    "hunyuan": ("hunyuan_v1_dense", HEADS | ALPHA),
    "hunyuan-moe": ("hunyuan_v1_moe", HEADS | {"num_experts": 6, "moe_topk": 3, "intermediate_size": 64}),
    "cohere2-moe": ("cohere2_moe", COHERE),
}
