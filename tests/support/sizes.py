"""What the configs of tiny models share. No two sizes are equal, and the vocabulary divides by no tp."""

import numpy as np

VOCAB, HIDDEN, HEADS, LAYERS, WIDTH, CONTEXT = 331, 192, 12, 3, 272, 128
IDS = np.random.default_rng(7).integers(8, 300, 40).tolist()
"""A prompt that outruns every window and original context below."""

TOKENS = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
SIZES = TOKENS | {
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "max_position_embeddings": CONTEXT,
}
LLAMA = SIZES | {"intermediate_size": WIDTH, "num_key_value_heads": 2, "rope_theta": 5000.0, "rms_norm_eps": 1e-5}
GPT = TOKENS | {"n_embd": HIDDEN, "n_layer": LAYERS, "n_head": HEADS, "n_positions": CONTEXT}
OPT = SIZES | {"ffn_dim": WIDTH}
PHI3 = LLAMA | {"original_max_position_embeddings": CONTEXT}
GEMMA2 = LLAMA | {"head_dim": 24, "query_pre_attn_scalar": 20, "sliding_window": 11}
ORIGINAL = {"original_max_position_embeddings": 16}
LLAMA3 = ORIGINAL | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + i / 10 for i in range(8)],
    "long_factor": [2 + i / 2 for i in range(8)],
}
