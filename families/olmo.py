"""OLMo 1, whose norms have no weights, and OLMoE."""

from __future__ import annotations

from . import llama
from .base.family import Family
from .rules import Activation, ExpertLayers, Key, Rotary, flag, positive

DEFAULTS = llama.DEFAULTS | {"vocab_size": 50304}

OLMO = Family(
    "olmo",
    "OlmoForCausalLM",
    DEFAULTS,
    (
        *llama.SHAPES,
        Activation("hidden_act"),
        Rotary(),
        *llama.ATTENTION_BIAS,
        Key("clip_qkv", "attention.qkv_clip", positive, optional=True),
    ),
    [llama.NAMES],
    {"norm.kind": "layer", "norm.gain": False, "norm.bias": False},
)

OLMOE = Family(
    "olmoe",
    "OlmoeForCausalLM",
    DEFAULTS
    | {"hidden_size": 2048, "intermediate_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 16}
    | {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "num_experts": 64, "num_experts_per_tok": 8},
    (
        *llama.DECODER,
        *llama.ATTENTION_BIAS,
        ExpertLayers(("num_experts",)),
        *flag("norm_topk_prob", "experts.router.renormalize", null=False),
    ),
    [llama.SEPARATE_EXPERTS, llama.STACKED_EXPERTS],
    {"attention.qk_norm": True, "attention.qk_norm_span": "all"},
    synonyms={"num_local_experts": "num_experts"},
)
