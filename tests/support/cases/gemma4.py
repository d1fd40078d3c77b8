from ..sizes import SIZES, VOCAB

GEMMA4 = SIZES | {"intermediate_size": 112, "num_key_value_heads": 4, "head_dim": 8, "global_head_dim": 24}
GEMMA4 |= {"sliding_window": 11, "final_logit_softcapping": 5.0, "vocab_size_per_layer_input": VOCAB}
SHARING = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
SHARING |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 20}
EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 48}
EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}

CASES = {"gemma4": ("gemma4_text", GEMMA4 | SHARING), "gemma4-moe": ("gemma4_text", GEMMA4 | EXPERTS)}
