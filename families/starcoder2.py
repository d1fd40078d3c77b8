"""StarCoder2: GPT's block, with rope, grouped queries and a window."""

from __future__ import annotations

from . import llama
from .base.family import Family
from .rules import ALL_BIASES, LAYER_NORM_AND_NO_GATE, Activation, Rotary, Window, epsilon, flag

STARCODER2 = Family(
    "starcoder2",
    "Starcoder2ForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 49152, "hidden_size": 3072, "intermediate_size": 12288, "num_hidden_layers": 30}
    | {"num_attention_heads": 24, "num_key_value_heads": 2, "max_position_embeddings": 4096, "norm_epsilon": 1e-5}
    | {"hidden_act": "gelu_pytorch_tanh", "use_bias": True, "tie_word_embeddings": True},
    (
        *llama.SHAPES,
        epsilon("norm_epsilon"),
        Activation("hidden_act"),
        Rotary(),
        Window(),
        *flag("use_bias", *ALL_BIASES),
    ),
    [llama.NAMES.having({"mlp.up": "mlp.c_fc", "mlp.down": "mlp.c_proj"})],
    LAYER_NORM_AND_NO_GATE,
    harmless=("residual_dropout", "embedding_dropout"),
)
