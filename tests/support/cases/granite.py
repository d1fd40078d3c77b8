from ..sizes import LLAMA

GRANITE = LLAMA | {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6}
GRANITE |= {"logits_scaling": 1.5, "tie_word_embeddings": True}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 80}
GRANITE4 = GRANITE | {"shared_intermediate_size": 112, "mamba_n_heads": 8, "mamba_d_state": 7, "mamba_chunk_size": 16}
DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"}
HYBRID = {"layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope", "mamba_n_groups": 2}

CASES = {
    "granite": ("granite", GRANITE),
    "granitemoe": ("granitemoe", GRANITE | EXPERTS),
    "granite4": ("granitemoehybrid", GRANITE4 | DENSE | {"layer_types": ["attention"] * 3}),
    "granite4-hybrid": ("granitemoehybrid", GRANITE4 | EXPERTS | HYBRID),
}
