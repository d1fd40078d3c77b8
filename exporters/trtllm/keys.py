"""The keys of config.json that only some classes read. Each function is given a config that its class has adapted."""

from __future__ import annotations

from typing import Any

from ...canonical.config import Config
from ...canonical.parts.experts import Experts, Router
from ...canonical.parts.rope import LongRopeScaling, rotary_share
from .architecture import Keys

_UNNORMALIZED, _RENORMALIZED, _SPARSE_MIXER, _BY_GROUPS, _BY_GROUPS_RENORMALIZED = range(5)


def llama_biases(config: Config) -> dict[str, Any]:
    layer = config.layers[0]
    return {"attn_bias": layer.attention.qkv_bias, "mlp_bias": layer.mlp.bias}


def joint_bias(config: Config) -> dict[str, Any]:
    return {"bias": config.layers[0].mlp.bias}


def rotary_pct(config: Config) -> dict[str, Any]:
    attention = config.layers[0].attention
    return {"rotary_pct": rotary_share(attention.rope.dims, attention.head_dim)} if attention.rope else {}


def clip_qkv(config: Config) -> dict[str, Any]:
    return {"clip_qkv": config.layers[0].attention.qkv_clip}


def logit_scale(config: Config) -> dict[str, Any]:
    return {"output_multiplier_scale": config.head.scale}


def moe(config: Config) -> dict[str, Any]:
    experts = config.first(Experts)
    return {"moe": {"num_experts": experts.count, "top_k": experts.active, **_routing(experts.router)}}


def _routing(router: Router) -> dict[str, Any]:
    if router.score == "sparse-mixer":
        return {"normalization_mode": _SPARSE_MIXER, "sparse_mixer_epsilon": router.mixer_epsilon}
    if router.groups == 1 and router.scale == 1:
        return {"normalization_mode": _RENORMALIZED if router.renormalize else _UNNORMALIZED}
    return {
        "normalization_mode": _BY_GROUPS_RENORMALIZED if router.renormalize else _BY_GROUPS,
        "device_limited_n_group": router.groups,
        "device_limited_topk_group": router.active_groups,
        "device_limited_routed_scaling_factor": router.scale,
    }


def qwen(kind: str) -> Keys:
    """The class reads seq_length, but only log-n attention uses it."""
    return lambda config: {"qwen_type": kind, "seq_length": 8192}


def qwen_experts(config: Config) -> dict[str, Any]:
    experts = config.first(Experts)
    shared = {"moe_shared_expert_intermediate_size": experts.shared.width} if experts.shared else {}
    return {"moe_intermediate_size": experts.expert.width, **shared}


def granite(config: Config) -> dict[str, Any]:
    attention = config.layers[0].attention
    return {
        "embedding_multiplier": config.embedding.scale,
        "attention_multiplier": round(attention.score_scale * attention.head_dim**0.5, 12),
        "residual_multiplier": config.wiring.scale,
    }


def gpt(config: Config) -> dict[str, Any]:
    """A gated name makes this class hold `fc` and `gate` apart, as Llama does."""
    attention, mlp = config.layers[0].attention, config.layers[0].mlp
    keys: dict[str, Any] = {"q_scaling": round(attention.head_dim**-0.5 / attention.score_scale, 15)}
    if mlp.gated:
        keys["hidden_act"] = "swiglu" if mlp.activation == "silu" else "geglu"
    return keys | ({"qk_layernorm": True} if attention.qk_norm else {})


def gptj(config: Config) -> dict[str, Any]:
    rope = config.layers[0].attention.rope
    assert rope
    return {"rotary_dim": rope.dims}


def gpt_neox(config: Config) -> dict[str, Any]:
    """The layers demand this second name for the base, though the table is made from rotary_base."""
    rope = config.layers[0].attention.rope
    assert rope
    return {"rotary_emb_base": rope.theta}


def falcon(config: Config) -> dict[str, Any]:
    return {
        "parallel_attention": config.layers[0].parallel,
        "new_decoder_architecture": config.wiring.placement == "parallel-own-norms",
    }


def mpt(config: Config) -> dict[str, Any]:
    alibi = config.layers[0].attention.alibi
    assert alibi
    return {"alibi_bias_max": alibi.max_bias}


def cohere(config: Config) -> dict[str, Any]:
    attention = config.layers[0].attention
    return {"attn_bias": attention.qkv_bias, "qk_layernorm": attention.qk_norm is not None}


def phimoe(config: Config) -> dict[str, Any]:
    scaling = config.find(LongRopeScaling)
    return dict.fromkeys(("longrope_short_mscale", "longrope_long_mscale"), scaling.magnitude) if scaling else {}


def glm(config: Config) -> dict[str, Any]:
    return {"chatglm_version": "glm4", "add_qkv_bias": config.layers[0].attention.qkv_bias}
