from ..sizes import HEADS, LLAMA, ORIGINAL

LATENT = {"num_key_value_heads": HEADS, "kv_lora_rank": 40, "q_lora_rank": 56}
LATENT |= {"qk_rope_head_dim": 10, "qk_nope_head_dim": 14, "v_head_dim": 18}
EXPERTS = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48, "n_shared_experts": 2}
V3 = LLAMA | LATENT | EXPERTS | {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1, "rms_norm_eps": 1e-3}
YARN = ORIGINAL | {"rope_type": "yarn", "factor": 8.0, "mscale": 0.7, "mscale_all_dim": 1.3}
V2 = V3 | {"rope_scaling": YARN, "topk_method": "group_limited_greedy", "routed_scaling_factor": 1.6}
LITE = {"q_lora_rank": None, "topk_method": "greedy", "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}

CASES = {
    "deepseek-v2": ("deepseek_v2", V2),
    "deepseek-v2-lite": ("deepseek_v2", V2 | LITE),
    "deepseek-v3": ("deepseek_v3", V3 | {"rope_scaling": YARN}),
    "deepseek-v3-plain-queries": (
        "deepseek_v3",
        V3 | {"q_lora_rank": None, "attention_bias": True, "norm_topk_prob": False, "n_group": 1, "topk_group": 1},
    ),
}
