"""Families with LayerNorms and an MLP without a gate."""

from ..sizes import CONTEXT, GPT, HEADS, HIDDEN, LAYERS, SIZES, TOKENS, WIDTH

ROPE = SIZES | {"intermediate_size": WIDTH, "rope_theta": 5000.0}
NEOX = SIZES | {"intermediate_size": 4 * HIDDEN, "rotary_emb_base": 5000.0, "rotary_pct": 0.5}
FALCON = SIZES | {"rope_theta": 5000.0}
FALCON_40B = FALCON | {"new_decoder_architecture": True, "num_kv_heads": 4}
# transformers rounds Falcon's ALiBi to bf16, which is exact only for the slopes of 8 heads or fewer.
FALCON_RW = {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False, "num_attention_heads": 8}
MPT = TOKENS | {"d_model": HIDDEN, "n_layers": LAYERS, "n_heads": HEADS, "max_seq_len": CONTEXT}

CASES = {
    "gptj": ("gptj", GPT | {"rotary_dim": 8}),
    "gpt-neox": ("gpt_neox", NEOX),
    "gpt-neox-sequential": ("gpt_neox", NEOX | {"use_parallel_residual": False, "intermediate_size": WIDTH}),
    "falcon-7b": ("falcon", FALCON),
    "falcon-11b": ("falcon", FALCON_40B | {"num_ln_in_parallel_attn": 1, "tie_word_embeddings": False}),
    "falcon-40b": ("falcon", FALCON_40B | {"bias": True}),
    "falcon-rw": ("falcon", SIZES | FALCON_RW),
    "bloom": ("bloom", TOKENS | {"hidden_size": HIDDEN, "n_layer": LAYERS, "n_head": HEADS, "seq_length": CONTEXT}),
    "mpt": ("mpt", MPT | {"attn_config": {"clip_qkv": 2.0}}),
    "gpt-bigcode": ("gpt_bigcode", GPT | {"n_inner": WIDTH}),
    "gpt-bigcode-all-heads": ("gpt_bigcode", GPT | {"multi_query": False, "scale_attn_weights": False}),
    "starcoder2": ("starcoder2", ROPE | {"num_key_value_heads": 2, "sliding_window": 11}),
    "nemotron": ("nemotron", ROPE | {"num_key_value_heads": 2, "head_dim": 24}),
    "persimmon": ("persimmon", ROPE),
}
