"""Configs of large published models, written from their facts: the sizes, and the keys off their defaults."""

import json


def _decoder(architecture, model_type, *, layers, hidden, heads, kv_heads, vocabulary, context, **more):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        **more,
    }


def _wrapped(text, **more):
    """The config of a model that also sees images. `text` names the outer class and the text model's type."""
    inner = {key: value for key, value in text.items() if key != "architectures"}
    outer = {key: text[key] for key in ("architectures", "tie_word_embeddings")}
    return outer | {"model_type": text["model_type"].removesuffix("_text"), "text_config": inner, **more}


def _yarn(factor, **more):
    return {"type": "yarn", "factor": factor, "original_max_position_embeddings": 4096, **more}


def _qwen3_5(architecture, model_type, *, layers, hidden, value_heads, **more):
    rope = {"rope_type": "default", "rope_theta": 10**7, "partial_rotary_factor": 0.25}
    text = _decoder(architecture, model_type, layers=layers, hidden=hidden, vocabulary=248320, context=262144, **more)
    text |= {
        "head_dim": 256,
        "attn_output_gate": True,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
    }
    return _wrapped(text, vision_config={"depth": 27, "hidden_size": 1152, "out_hidden_size": hidden})


_FP8_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_FP8 = {"dynamic": False, "num_bits": 8, "type": "float"}
_MODELOPT = {"name": "modelopt", "version": "0.33.0"}
_DEEPSEEK = {
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_layer_freq": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "quantization_config": _FP8_BLOCKS,
}
_QWEN3 = {"heads": 64, "vocabulary": 151936, "context": 40960, "head_dim": 128, "rope_theta": 1e6}
_QWEN3_5_27B = _qwen3_5(
    "Qwen3_5ForConditionalGeneration", "qwen3_5_text", layers=64, hidden=5120, heads=24, kv_heads=4, value_heads=48,
    intermediate_size=17408,
)  # fmt: skip
_KIMI_K2 = _decoder(
    "DeepseekV3ForCausalLM", "kimi_k2", layers=61, hidden=7168, heads=64, kv_heads=64, vocabulary=163840,
    context=131072, first_k_dense_replace=1, n_routed_experts=384, n_group=1, topk_group=1, routed_scaling_factor=2.827,
    rope_theta=5e4, rope_scaling=_yarn(32.0, beta_fast=1.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0), **_DEEPSEEK,
)  # fmt: skip
_MIXED_PRECISION = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "producer": _MODELOPT,
    "kv_cache_scheme": _FP8,
    "quantized_layers": {
        "model.language_model.layers.0.linear_attn.out_proj": {"quant_algo": "FP8"},
        "model.language_model.layers.0.mlp.down_proj": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
    },
}

# fmt: off
CONFIGS = {
    "DeepSeek-V3": _decoder(
        "DeepseekV3ForCausalLM", "deepseek_v3", layers=61, hidden=7168, heads=128, kv_heads=128, vocabulary=129280,
        context=163840, first_k_dense_replace=3, n_routed_experts=256, n_group=8, topk_group=4,
        routed_scaling_factor=2.5, num_nextn_predict_layers=1, rope_theta=10000,
        rope_scaling=_yarn(40, beta_fast=32, beta_slow=1, mscale=1.0, mscale_all_dim=1.0), **_DEEPSEEK,
    ),
    "DeepSeek-V4-Flash": _decoder(
        "DeepseekV4ForCausalLM", "deepseek_v4", layers=43, hidden=4096, heads=64, kv_heads=1, vocabulary=129280,
        context=1048576, head_dim=512, n_routed_experts=256, num_experts_per_tok=6, moe_intermediate_size=2048,
        expert_dtype="fp4", sliding_window=128, quantization_config=_FP8_BLOCKS | {"scale_fmt": "ue8m0"},
    ),
    "Gemma-4-26B-A4B": _wrapped(
        _decoder(
            "Gemma4ForConditionalGeneration", "gemma4_text", layers=30, hidden=2816, heads=16, kv_heads=8,
            vocabulary=262144, context=262144, head_dim=256, global_head_dim=512, num_global_key_value_heads=2,
            attention_k_eq_v=True, intermediate_size=2112, enable_moe_block=True, num_experts=128, top_k_experts=8,
            moe_intermediate_size=704, hidden_size_per_layer_input=0, final_logit_softcapping=30.0,
            sliding_window=1024, layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * 5,
            use_bidirectional_attention="vision", tie_word_embeddings=True,
        ),
        vision_config={"num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304, "head_dim": 72},
        audio_config=None,
    ),
    "GLM-5-FP8": _decoder(
        "GlmMoeDsaForCausalLM", "glm_moe_dsa", layers=78, hidden=6144, heads=64, kv_heads=64, vocabulary=154880,
        context=202752, first_k_dense_replace=3, n_routed_experts=256, index_n_heads=32, index_topk=2048,
        **_DEEPSEEK | {"intermediate_size": 12288, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256},
    ),
    "gpt-oss-20b": _decoder(
        "GptOssForCausalLM", "gpt_oss", layers=24, hidden=2880, heads=64, kv_heads=8, vocabulary=201088, context=131072,
        head_dim=64, intermediate_size=2880, num_local_experts=32, num_experts_per_tok=4, sliding_window=128,
        layer_types=["sliding_attention", "full_attention"] * 12, swiglu_limit=7.0, rope_theta=150000,
        rope_scaling=_yarn(32.0, beta_fast=32.0, beta_slow=1.0, truncate=False),
        quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
    ),
    "Kimi-K2": _KIMI_K2,
    "Kimi-K2.5": _wrapped(
        _KIMI_K2 | {"architectures": ["KimiK25ForConditionalGeneration"]},
        model_type="kimi_k25",
        vision_config={"vt_num_hidden_layers": 27, "vt_hidden_size": 1152},
    ),
    "Llama-4-Scout": _wrapped(
        _decoder(
            "Llama4ForConditionalGeneration", "llama4_text", layers=48, hidden=5120, heads=40, kv_heads=8,
            vocabulary=202048, context=10485760, head_dim=128, intermediate_size=8192, intermediate_size_mlp=16384,
            num_local_experts=16, num_experts_per_tok=1, attention_chunk_size=8192, rope_theta=5e5,
            rope_scaling={
                "rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0,
                "original_max_position_embeddings": 8192,
            },
        ),
    ),
    "MiMo-7B": _decoder(
        "MiMoForCausalLM", "mimo", layers=36, hidden=4096, heads=32, kv_heads=8, vocabulary=151680, context=32768,
        head_dim=128, intermediate_size=11008, sliding_window=32768, use_sliding_window=False,
    ),
    "MiniMax-M2.5": _decoder(
        "MiniMaxM2ForCausalLM", "minimax_m2", layers=62, hidden=3072, heads=48, kv_heads=8, vocabulary=200064,
        context=196608, head_dim=128, intermediate_size=1536, num_local_experts=256, num_experts_per_tok=8,
        rotary_dim=64, rope_theta=5 * 10**6, scoring_func="sigmoid", quantization_config=_FP8_BLOCKS,
    ),
    "Nemotron-3-Nano-30B-A3B": _decoder(
        "NemotronHForCausalLM", "nemotron_h", layers=52, hidden=2688, heads=32, kv_heads=2, vocabulary=131072,
        context=262144, head_dim=128, hybrid_override_pattern="MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4,
        intermediate_size=1856, mamba_num_heads=64, mamba_head_dim=64, n_groups=8, ssm_state_size=128,
        n_routed_experts=128, num_experts_per_tok=6, moe_intermediate_size=1856,
        moe_shared_expert_intermediate_size=3712, routed_scaling_factor=2.5,
    ),
    "Qwen3-32B-FP8": _decoder(
        "Qwen3ForCausalLM", "qwen3", layers=64, hidden=5120, kv_heads=8, intermediate_size=25600, **_QWEN3,
        quantization_config={
            "quant_algo": "FP8", "kv_cache_scheme": "FP8", "producer": _MODELOPT, "ignore": ["lm_head"],
            "config_groups": {"group_0": {"weights": _FP8, "input_activations": _FP8}},
        },
    ),
    "Qwen3-235B-A22B-NVFP4": _decoder(
        "Qwen3MoeForCausalLM", "qwen3_moe", layers=94, hidden=4096, kv_heads=4, intermediate_size=12288,
        num_experts=128, num_experts_per_tok=8, moe_intermediate_size=1536, norm_topk_prob=True, **_QWEN3,
    ),
    "Qwen3-VL-8B": _wrapped(
        _decoder(
            "Qwen3VLForConditionalGeneration", "qwen3_vl_text", layers=36, hidden=4096, heads=32, kv_heads=8,
            vocabulary=151936, context=262144, head_dim=128, intermediate_size=12288, rope_theta=5 * 10**6,
        ),
        vision_config={"depth": 27, "hidden_size": 1152, "out_hidden_size": 4096},
    ),
    "Qwen3.5-27B": _QWEN3_5_27B,
    "Qwen3.5-35B-A3B": _qwen3_5(
        "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text", layers=40, hidden=2048, heads=16, kv_heads=2,
        value_heads=32, num_experts=256, num_experts_per_tok=8, moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
    "Qwen3.6-27B-NVFP4": _QWEN3_5_27B | {"quantization_config": _MIXED_PRECISION},
}
# fmt: on
_HF_QUANT_CONFIGS = {
    "Qwen3-32B-FP8": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]},
    "Qwen3-235B-A22B-NVFP4": {
        "quant_algo": "NVFP4",
        "group_size": 16,
        "exclude_modules": ["lm_head", *(f"model.layers.{layer}.mlp.gate" for layer in range(94))],
    },
}


def write_configs(name, folder):
    """Write a model's config.json, and ModelOpt's hf_quant_config.json where it has one."""
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    if name in _HF_QUANT_CONFIGS:
        quantization = _HF_QUANT_CONFIGS[name] | {"kv_cache_quant_algo": "FP8"}
        (folder / "hf_quant_config.json").write_text(json.dumps({"producer": _MODELOPT, "quantization": quantization}))
