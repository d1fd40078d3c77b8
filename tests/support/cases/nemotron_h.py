from ..sizes import SIZES, WIDTH

MAMBA = {"mamba_num_heads": 6, "mamba_head_dim": 20, "ssm_state_size": 7, "n_groups": 2, "chunk_size": 16}
HYBRID = SIZES | MAMBA | {"intermediate_size": WIDTH, "num_key_value_heads": 2, "head_dim": 24}
EXPERTS = {"n_routed_experts": 6, "moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 80}
BIASES = {"mlp_bias": True, "use_bias": True, "use_conv_bias": False}

CASES = {
    "nemotron-h": ("nemotron_h", HYBRID | {"hybrid_override_pattern": "M-M*-"}),
    "nemotron-h-experts": (
        "nemotron_h",
        HYBRID | EXPERTS | BIASES | {"hybrid_override_pattern": "ME*-", "time_step_limit": [0.3, 1.1]},
    ),
    "nemotron-3-latent": (
        "nemotron_h",
        HYBRID | EXPERTS | {"hybrid_override_pattern": "ME*E", "moe_latent_size": 64, "ssm_state_size": 10},
    ),
}
