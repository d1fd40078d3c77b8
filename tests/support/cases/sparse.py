"""Each indexer picks fewer keys than the test's prompt has. Many heads make ties at a score of 0 rare."""

from ..sizes import IDS, LLAMA, ORIGINAL, SIZES
from .deepseek import V3, YARN
from .hybrids import DELTA, EXPERTS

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
QWEN4 = DELTA | {"hc_count": 3, "hc_lowrank": 20, "output_gate_type": "sigmoid", "indexer_kv_heads": 1}
QWEN4 |= {"indexer_n_heads": 24, "indexer_head_dim": 16, "indexer_compress_ratio": 4, "indexer_budget": 12}
NGRAMS = {"ple_layer_ids": [3], "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 3}
NGRAMS |= {"eos_token_id": IDS[9], "make_ngram_vocab_size_divisible_by": 32, "ple_embed_dim": None}
TWO_TABLES = {"ple_layer_ids": [1, 3], "ngram_size": 4, "ple_embed_dim": 30, "ple_conv_kernel_size": 3, "seed": 7}

CASES = {
    "deepseek-v3.2": ("deepseek_v32", V3 | INDEXER | {"rope_scaling": YARN}),
    "glm-5": ("glm_moe_dsa", V3 | INDEXER | {"indexer_types": ["full", "full", "shared"]}),
    "deepseek-v4": ("deepseek_v4", V4),
    "minimax-m3": ("minimax_m3_vl_text", M3),
    "qwen4": ("qwen4_text", QWEN4 | {"output_gate_type": None}),
    "qwen4-exp": ("qwen4_exp_text", QWEN4 | EXPERTS | NGRAMS),
    "qwen4-moe": ("qwen4_moe_text", QWEN4 | EXPERTS | NGRAMS | TWO_TABLES | {"norm_topk_prob": False}),
}
