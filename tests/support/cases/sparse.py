"""Each indexer picks fewer keys than the test's prompt has. Many heads make ties at a score of 0 rare."""

from ..sizes import LLAMA, ORIGINAL, SIZES
from .deepseek import V3, YARN

INDEXER = {"index_n_heads": 24, "index_head_dim": 64, "index_topk": 9}
V4 = SIZES | INDEXER | {"num_hidden_layers": 4, "index_topk": 5, "sliding_window": 7, "rope_theta": 5000.0}
V4 |= {"head_dim": 32, "qk_rope_head_dim": 8, "q_lora_rank": 56, "o_groups": 3, "o_lora_rank": 20}
V4 |= {"compress_ratios": [0, 4, 128, 4], "compress_rate_hca": 9, "compress_rope_theta": 9000.0}
V4 |= {"n_routed_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48, "num_hash_layers": 2}
V4 |= {"swiglu_limit": 1.5, "rope_scaling": ORIGINAL | {"type": "yarn", "factor": 8.0}}
M3 = LLAMA | {"head_dim": 24, "partial_rotary_factor": 0.5, "num_local_experts": 6, "num_experts_per_tok": 3}
M3 |= {"intermediate_size": 48, "dense_intermediate_size": 80, "shared_intermediate_size": 96, "swiglu_limit": 1.5}
M3 |= {"moe_layer_freq": [0, 1, 1], "layer_types": ["full_attention", "indexed_attention", "indexed_attention"]}
M3 |= {"index_n_heads": 2, "index_head_dim": 20, "index_block_size": 4, "index_topk_blocks": 3}

CASES = {
    "deepseek-v3.2": ("deepseek_v32", V3 | INDEXER | {"rope_scaling": YARN}),
    "glm-5": ("glm_moe_dsa", V3 | INDEXER | {"indexer_types": ["full", "full", "shared"]}),
    "deepseek-v4": ("deepseek_v4", V4),
    "minimax-m3": ("minimax_m3_vl_text", M3),
}
