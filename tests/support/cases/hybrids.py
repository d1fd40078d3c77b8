"""Families with DeltaNet or short convolutions in place of attention in some layers."""

from ..sizes import LLAMA

DELTA = LLAMA | {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 24}
DELTA |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 14,
}
DELTA |= {"partial_rotary_factor": 0.5}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
EXPERTS |= {"shared_expert_intermediate_size": 80}
LFM2 = LLAMA | {"full_attn_idxs": [1], "block_multiple_of": 16, "block_ffn_dim_multiplier": 1.1, "conv_bias": True}

CASES = {
    "qwen3-next": ("qwen3_next", DELTA | EXPERTS | {"mlp_only_layers": [0], "attention_bias": True}),
    "qwen3.5": ("qwen3_5_text", DELTA),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA | EXPERTS),
    "lfm2": ("lfm2", LFM2),
}
