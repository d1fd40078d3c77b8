"""Jais 2: LayerNorm, biases, and an MLP without a gate."""

from __future__ import annotations

from . import llama
from .base.family import Family
from .rules import LAYER_NORM_AND_NO_GATE, Activation, Rotary, WholeHeads, epsilon, flag

JAIS2 = Family(
    "jais2",
    "Jais2ForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 150272, "hidden_size": 3328, "intermediate_size": 26624, "num_attention_heads": 26}
    | {"max_position_embeddings": 8192, "hidden_act": "relu2", "layer_norm_eps": 1e-5}
    | {"attention_bias": True, "mlp_bias": True},
    (
        *llama.SHAPES,
        epsilon("layer_norm_eps"),
        Activation("hidden_act", {"relu2": "relu2"}),  # With another, a better known family has the model.
        Rotary(),
        *llama.ATTENTION_BIAS,
        *flag("mlp_bias", "mlp.bias"),
        WholeHeads(),
    ),
    [llama.NAMES],
    LAYER_NORM_AND_NO_GATE,
)
