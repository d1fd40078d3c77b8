"""What each model class of TensorRT-LLM makes of its config: the keys that it reads, and what it holds fixed."""

import math
from types import SimpleNamespace


def settings(config):
    """A class's function gets the config with the common defaults, and returns where it differs from Llama."""
    plain_size = config["hidden_size"] // config["num_attention_heads"]
    common = {"norm_epsilon": 1e-5, "head_size": plain_size, "rotary_base": 10000.0, "output_multiplier_scale": 1.0}
    name = config["architecture"].removesuffix("ForCausalLM")
    own = {"Cohere": {"output_multiplier_scale": 0.0625}, "Dbrx": {"rotary_base": 5e5}}.get(name, {})
    c = common | own | config
    llama = {
        "pipelines": True,
        "layer_norm": False,
        "norm_bias": False,
        "eps": c["norm_epsilon"],
        "final_eps": c["norm_epsilon"],
        "wiring": "pre",
        "mlp_norm": "post_layernorm",
        "head_size": c["head_size"],
        "kv_heads": c["num_key_value_heads"],
        "width": c["intermediate_size"],
        "activation": c["hidden_act"],
        "has_gate": True,
        "rotary_base": c["rotary_base"],
        "rotary_pct": 1.0,
        "positions": c["position_embedding_type"],
        "score_factor": 1.0,
        "embedding_scale": 1.0,
        "residual_scale": 1.0,
        "logit_scale": c["output_multiplier_scale"],
        "alibi_bias_max": 8,
        **dict.fromkeys(("qkv_bias", "dense_bias", "mlp_bias", "head_bias", "qk_norm", "embedding_norm", "clip")),
        **dict.fromkeys(("biases_before_sum", "embedding_axis", "shared_width", "score_cap", "logit_cap", "latent")),
    }
    fixed_size = {} if name in _OWN_HEAD_SIZE else {"head_size": plain_size}
    return SimpleNamespace(**llama | fixed_size | _CLASSES[name](c))


def _biases(present):
    return dict.fromkeys(("qkv_bias", "dense_bias", "mlp_bias"), present)


def _classic(bias=True):
    return {"layer_norm": True, "norm_bias": True, "has_gate": False, **_biases(bias)}


def _fixed(c, **more):
    """The older classes: no stages, no grouped queries, and the default epsilon."""
    return (
        _classic() | {"pipelines": False, "kv_heads": c["num_attention_heads"], "eps": 1e-5, "final_eps": 1e-5} | more
    )


def _llama(c):
    return _biases(c.get("attn_bias")) | {
        "mlp_bias": c.get("mlp_bias"),
        "score_factor": c.get("attention_multiplier", 1),
        "embedding_scale": c.get("embedding_multiplier", 1),
        "residual_scale": c.get("residual_multiplier", 1),
    }


def _qwen(c):
    kind = c["qwen_type"]
    return {
        "qkv_bias": c.get("attn_bias", True),
        "qk_norm": kind.startswith("qwen3") and ("shared", 1e-5),
        "width": c["moe_intermediate_size" if kind.endswith("moe") else "intermediate_size"],
        "shared_width": kind == "qwen2_moe" and c["moe_shared_expert_intermediate_size"],
    }


def _gemma(c):
    axis = c.get("embedding_sharding_dim", 0)
    return _llama(c) | {"embedding_scale": math.sqrt(c["hidden_size"]), "embedding_axis": axis}


def _gemma2(c):
    return _gemma(c) | {
        "wiring": "four norms",
        "score_factor": math.sqrt(c["head_size"] / c["query_pre_attn_scalar"]),
        "score_cap": c.get("attn_logit_softcapping"),
        "logit_cap": c["final_logit_softcapping"],
    }


def _phi3(c):
    return {"pipelines": False, "has_gate": False, "rotary_pct": c["rotary_pct"]}


def _gpt(c):
    plain = {"swiglu": "silu", "geglu": "gelu"}.get(c["hidden_act"])
    return _classic(c.get("bias", True)) | {
        "has_gate": bool(plain),
        "activation": plain or c["hidden_act"],
        "rotary_pct": c.get("rotary_pct", 1.0),
        "score_factor": 1 / c.get("q_scaling", 1.0),
        "qk_norm": c.get("qk_layernorm") and ("shared", c["norm_epsilon"]),
    }


def _gptj(c):
    own = {"qkv_bias": False, "dense_bias": False, "head_bias": True, "biases_before_sum": "first rank only"}
    rotary = {"positions": "rope_gptj", "rotary_pct": c.get("rotary_dim", 64) / c["head_size"]}
    return _fixed(c, eps=c["norm_epsilon"], wiring="parallel", width=4 * c["hidden_size"], **own, **rotary)


def _gpt_neox(c):
    assert c["rotary_emb_base"] == c["rotary_base"]
    own = {"wiring": "parallel, two norms", "mlp_norm": "post_attention_layernorm", "rotary_pct": c["rotary_pct"]}
    return _fixed(c, width=4 * c["hidden_size"], **own)


def _falcon(c):
    is_new, own = c.get("new_decoder_architecture"), _classic(c.get("bias")) | {"final_eps": 1e-5}
    if is_new and c.get("num_ln_in_parallel_attn") != 1:
        return own | {"wiring": "parallel, two norms", "mlp_norm": "mlp_layernorm", "biases_before_sum": "all"}
    return own | ({"wiring": "parallel", "biases_before_sum": "all"} if is_new or c.get("parallel_attention") else {})


def _mpt(c):
    own = {"norm_bias": False, "clip": c.get("clip_qkv"), "alibi_bias_max": c.get("alibi_bias_max", 8)}
    shape = {"pipelines": False, "final_eps": 1e-5, "width": 4 * c["hidden_size"], "head_bias": c.get("bias")}
    return _classic(c.get("bias")) | own | shape


def _cohere(c):
    own = {"layer_norm": True, "wiring": "parallel", "positions": "rope_gptj", "embedding_axis": 0, "mlp_bias": False}
    return _biases(c.get("attn_bias")) | own | {"qk_norm": c.get("qk_layernorm") and ("each", c["norm_epsilon"])}


def _glm(c):
    assert c["chatglm_version"] == "glm4"
    own = {"pipelines": False, "has_gate": False, "rotary_pct": c.get("rotary_pct", 0.5)}
    return own | {"qkv_bias": c.get("add_qkv_bias", True)}


_OWN_HEAD_SIZE = [
    "Llama",
    "Mistral",
    "Mixtral",
    "Qwen2",
    "Qwen2Moe",
    "Qwen3",
    "Qwen3Moe",
    "Gemma",
    "Gemma2",
    "Gemma3",
    "GPT",
    "Cohere",
]
_CLASSES = {
    **dict.fromkeys(("Llama", "Mistral", "Mixtral"), _llama),
    **dict.fromkeys(("Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe"), _qwen),
    "Gemma": _gemma,
    "Gemma2": _gemma2,
    "Gemma3": lambda c: _gemma2(c) | {"qk_norm": ("shared", 1e-5), "score_cap": None},
    "Phi": lambda c: _fixed(c, wiring="parallel", head_bias=True, rotary_pct=c["rotary_pct"]),
    "Phi3": _phi3,
    "PhiMoE": lambda c: _classic() | _phi3(c) | {"mlp_bias": False, "head_bias": True},
    "GPT": _gpt,
    "OPT": lambda c: _fixed(c, wiring="pre" if c.get("do_layer_norm_before") else "post"),
    "GPTJ": _gptj,
    "GPTNeoX": _gpt_neox,
    "Falcon": _falcon,
    "Bloom": lambda c: _fixed(c, kv_heads=c["num_key_value_heads"], activation="gelu", embedding_norm=True),
    "MPT": _mpt,
    "Cohere": _cohere,
    "Dbrx": lambda c: _biases(c.get("bias")) | {"layer_norm": True, "clip": c.get("clip_qkv")},
    "ChatGLM": _glm,
    "DeepseekV2": lambda c: {"latent": True, "shared_width": c["moe"].get("shared_expert_intermediate_size")},
}
