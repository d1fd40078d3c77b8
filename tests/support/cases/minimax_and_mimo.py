from ..sizes import LLAMA, SIZES, WIDTH

M2 = LLAMA | {"head_dim": 24, "rotary_dim": 12, "intermediate_size": 48}
ROPES = {
    kind: {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": 0.5}
    for kind, theta in (("full_attention", 5000.0), ("sliding_attention", 300.0))
}
MIMO = SIZES | {"intermediate_size": WIDTH, "num_key_value_heads": 2, "head_dim": 24, "v_head_dim": 20}
MIMO |= {"sliding_window_size": 10, "rope_parameters": ROPES, "attention_value_scale": 0.6}

CASES = {
    "minimax-m2": ("minimax_m2", M2 | {"num_local_experts": 6, "num_experts_per_tok": 3}),
    "mimo-v2": ("mimo_v2_flash", MIMO | {"n_routed_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48}),
}
