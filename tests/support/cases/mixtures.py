from ..sizes import CONTEXT, HEADS, HIDDEN, LAYERS, LLAMA, LONGROPE, ORIGINAL, TOKENS

DBRX = TOKENS | {"d_model": HIDDEN, "n_layers": LAYERS, "n_heads": HEADS, "max_seq_len": CONTEXT, "rope_theta": 5000.0}
DBRX["attn_config"] = {"kv_n_heads": 2, "clip_qkv": 2.0, "rope_theta": 5000.0}
DBRX["ffn_config"] = {"ffn_hidden_size": 80, "moe_num_experts": 4, "moe_top_k": 2}
PHIMOE = LLAMA | {"num_local_experts": 4, "router_jitter_noise": 0.2, "attention_bias": True, "lm_head_bias": True}
# transformers 5 never turns to this family's long factors, so both are the same here.
PHIMOE_ROPE = LONGROPE | ORIGINAL | {"long_factor": LONGROPE["short_factor"], "short_mscale": 1.2, "long_mscale": 1.2}
QWEN = LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 80}
QWEN |= {"shared_expert_intermediate_size": 112}

CASES = {
    "dbrx": ("dbrx", DBRX),
    "phimoe": ("phimoe", PHIMOE),
    "phimoe-longrope": ("phimoe", PHIMOE | {"rope_scaling": PHIMOE_ROPE}),
    "qwen2-moe": ("qwen2_moe", QWEN),
}
