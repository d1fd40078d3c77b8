from ..sizes import CONTEXT, HEADS, HIDDEN, LAYERS, LLAMA, LLAMA3, LONGROPE, ORIGINAL, TOKENS

DBRX = TOKENS | {"d_model": HIDDEN, "n_layers": LAYERS, "n_heads": HEADS, "max_seq_len": CONTEXT, "rope_theta": 5000.0}
DBRX["attn_config"] = {"kv_n_heads": 2, "clip_qkv": 2.0, "rope_theta": 5000.0}
DBRX["ffn_config"] = {"ffn_hidden_size": 80, "moe_num_experts": 4, "moe_top_k": 2}
PHIMOE = LLAMA | {"num_local_experts": 4, "router_jitter_noise": 0.2, "attention_bias": True, "lm_head_bias": True}
# transformers 5 never turns to this family's long factors, so both are the same here.
PHIMOE_ROPE = LONGROPE | ORIGINAL | {"long_factor": LONGROPE["short_factor"], "short_mscale": 1.2, "long_mscale": 1.2}
QWEN = LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 80}
QWEN |= {"shared_expert_intermediate_size": 112}
GLM = LLAMA | {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "head_dim": 24}
GLM |= {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5}
EXPERTS = LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 80, "head_dim": 24}
GPT_OSS = EXPERTS | {"sliding_window": 11, "swiglu_limit": 1.5}
GPT_OSS["rope_scaling"] = ORIGINAL | {"rope_type": "yarn", "factor": 8.0, "truncate": False}
LLAMA4 = EXPERTS | {"intermediate_size_mlp": 112, "interleave_moe_layer_step": 2, "no_rope_layer_interval": 3}
LLAMA4 |= {"attention_chunk_size": 13, "floor_scale": 9, "attn_scale": 0.4}
LLAMA4["rope_scaling"] = LLAMA3 | {"high_freq_factor": 1.0}

CASES = {
    "dbrx": ("dbrx", DBRX),
    "phimoe": ("phimoe", PHIMOE),
    "phimoe-longrope": ("phimoe", PHIMOE | {"rope_scaling": PHIMOE_ROPE}),
    "qwen2-moe": ("qwen2_moe", QWEN),
    "olmoe": ("olmoe", LLAMA | {"num_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 80}),
    "glm4-moe": ("glm4_moe", GLM),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "llama4": ("llama4_text", LLAMA4),
}
