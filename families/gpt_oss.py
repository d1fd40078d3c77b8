"""gpt-oss: attention sinks, and experts with biases and a clamped gate."""

from __future__ import annotations

from . import llama
from .base.family import Family
from .naming.steps import InterleaveGate, Transpose
from .rules import ExpertLayers, Key, Requires, Rotary, Window, all_but_every, positive
from .rules.rope import scaled_by_default
from .rules.rope_scaling import ORIGINAL

YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL: 4096}
EXPERT_TENSORS = {"gate": "gate_up_proj", "up": "gate_up_proj", "down": "down_proj"}
NAMES = llama.STACKED_EXPERTS.having(
    {"attn.sinks.weight": "self_attn.sinks", "mlp.router": "mlp.router"}
    | {f"mlp.experts.{module}.bias": f"mlp.experts.{name}_bias" for module, name in EXPERT_TENSORS.items()},
    InterleaveGate(),
    Transpose(("mlp.experts.gate", "mlp.experts.down")),
)

GPT_OSS = Family(
    "gpt_oss",
    "GptOssForCausalLM",
    {"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36}
    | {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": True}
    | {"max_position_embeddings": 131072, "rope_theta": 150000.0, "sliding_window": 128, "rms_norm_eps": 1e-5}
    | {"num_local_experts": 128, "num_experts_per_tok": 4, "swiglu_limit": 7.0},
    (
        *llama.SHAPES,
        llama.RMS_NORM,
        Rotary(),
        *llama.ATTENTION_BIAS,
        Window(all_but_every(2)),
        ExpertLayers(("num_local_experts",)),
        Key("swiglu_limit", "mlp.limit", positive),
        Requires("swiglu_alpha", 1.702),  # With it, the gate's activation is quick-gelu.
    ),
    [NAMES],
    {"attention.sinks": True, "experts.router.bias": True}
    | {"mlp.activation": "quick-gelu", "mlp.up_offset": 1.0, "mlp.bias": True},
    upgrade=scaled_by_default(YARN),
    harmless=["hidden_act"],  # never read
    synonyms={"num_experts": "num_local_experts"},
)
