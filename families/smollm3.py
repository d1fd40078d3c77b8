"""SmolLM3: a Llama in which every fourth layer has no rope."""

from __future__ import annotations

from . import llama
from .base.family import Family
from .rules import Window, flag
from .rules.rope_by_layer import RopeLayers, has_rope

SMOLLM3 = Family(
    "smollm3",
    "SmolLM3ForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16}
    | {"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True},
    (
        *llama.DECODER,
        *llama.ATTENTION_BIAS,
        *flag("mlp_bias", "mlp.bias"),
        RopeLayers(),
        Window(lambda fields, layer: not has_rope(fields, layer), switch="use_sliding_window"),
    ),
    [llama.NAMES],
)
