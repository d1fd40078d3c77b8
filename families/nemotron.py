"""Nemotron-4 and Minitron, whose LayerNorms store their gain less 1."""

from __future__ import annotations

from . import llama
from .base.family import Family
from .rules import LAYER_NORM_AND_NO_GATE, Activation, Rotary, epsilon, flag
from .rules.rope_scaling import SHARE

NEMOTRON = Family(
    "nemotron",
    "NemotronForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 256000, "hidden_size": 6144, "intermediate_size": 24576, "num_attention_heads": 48}
    | {"max_position_embeddings": 4096, "hidden_act": "relu2", "norm_eps": 1e-5, SHARE: 0.5},
    (
        *llama.SHAPES,
        epsilon("norm_eps"),
        Activation("hidden_act"),
        Rotary(partial=True),
        *llama.ATTENTION_BIAS,
        *flag("mlp_bias", "mlp.bias"),
    ),
    [llama.NAMES],
    LAYER_NORM_AND_NO_GATE | {"norm.offset": True},
)
