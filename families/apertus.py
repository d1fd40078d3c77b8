"""Apertus: norms on q and k, and an MLP without a gate whose activation, xIELU, is trained."""

from __future__ import annotations

from ..canonical.parts.mlp import XIELU
from . import llama
from .base.family import Family
from .naming.steps import Scalars
from .rules import Activation, Requires, Rotary
from .rules.rope import scaled_by_default

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODULES = {"attn_norm": "attention_layernorm", "mlp_norm": "feedforward_layernorm"}
MODULES |= {f"mlp.{number}.weight": f"mlp.act_fn.{number}" for number in XIELU}

APERTUS = Family(
    "apertus",
    "ApertusForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 131072, "intermediate_size": 14336, "max_position_embeddings": 65536, "rms_norm_eps": 1e-5}
    | {"hidden_act": "xielu", "rope_theta": 1.2e7},
    (
        *llama.SHAPES,
        llama.RMS_NORM,
        Activation("hidden_act", {"xielu": "xielu"}),
        Rotary(),
        *llama.ATTENTION_BIAS,
        Requires("qk_norm", True),
        Requires("post_norm", False),
    ),
    [llama.NAMES.having(MODULES, Scalars(("mlp.beta", "mlp.eps")))],
    {"attention.qk_norm": True, "mlp.gated": False},
    upgrade=scaled_by_default(LLAMA3_ROPE),
)
