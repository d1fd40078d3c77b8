"""The keys of config.json that only some classes read. Each function is given a config that its class has adapted."""

from __future__ import annotations

from typing import Any

from ...canonical.config import Config
from ...canonical.parts.experts import Experts, Router
from ...canonical.parts.rope import LongRopeScaling, rotary_share
from ...families.rules.draft import value_at
from .architecture import Keys

_UNNORMALIZED, _RENORMALIZED, _SPARSE_MIXER = range(3)


def stating(**paths: str) -> Keys:
    """Keys that each hold one value of the config as it is. Its path is that of a family's declaration."""
    return lambda config: {key: value_at(config, path) for key, path in paths.items()}


llama_biases = stating(attn_bias="attention.qkv_bias", mlp_bias="mlp.bias")
joint_bias = stating(bias="mlp.bias")
clip_qkv = stating(clip_qkv="attention.qkv_clip")
logit_scale = stating(output_multiplier_scale="head.scale")


def rotary_pct(config: Config) -> dict[str, Any]:
    attention = config.layers[0].attention
    return {"rotary_pct": rotary_share(attention.rope.dims, attention.head_dim)} if attention.rope else {}


def moe(config: Config) -> dict[str, Any]:
    experts, router = config.first(Experts), config.first(Router)
    routing: dict[str, Any] = {"normalization_mode": _RENORMALIZED if router.renormalize else _UNNORMALIZED}
    if router.score == "sparse-mixer":
        routing = {"normalization_mode": _SPARSE_MIXER, "sparse_mixer_epsilon": router.mixer_epsilon}
    return {"moe": {"num_experts": experts.count, "top_k": experts.active, **routing}}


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


def falcon(config: Config) -> dict[str, Any]:
    return {
        "parallel_attention": config.layers[0].parallel,
        "new_decoder_architecture": config.wiring.placement == "parallel-own-norms",
    }


def cohere(config: Config) -> dict[str, Any]:
    attention = config.layers[0].attention
    return {"attn_bias": attention.qkv_bias, "qk_layernorm": attention.qk_norm is not None}


def phimoe(config: Config) -> dict[str, Any]:
    scaling = config.find(LongRopeScaling)
    return dict.fromkeys(("longrope_short_mscale", "longrope_long_mscale"), scaling.magnitude) if scaling else {}


def glm(config: Config) -> dict[str, Any]:
    return {"chatglm_version": "glm4", "add_qkv_bias": config.layers[0].attention.qkv_bias}
