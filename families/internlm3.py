"""InternLM 3: a Llama with other keys for its biases."""

from __future__ import annotations

from . import llama
from .base.family import Family
from .rules import flag

INTERNLM3 = Family(
    "internlm3",
    "InternLM3ForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 128512, "intermediate_size": 10240, "num_hidden_layers": 48, "num_key_value_heads": 2}
    | {"head_dim": 128, "max_position_embeddings": 32768, "rms_norm_eps": 1e-5},
    (
        *llama.DECODER,
        *flag("attention_bias", "attention.qkv_bias"),
        *flag("mlp_bias", "attention.out_bias", "mlp.bias"),
    ),
    [llama.NAMES],
    ships_code=True,
    synonyms={"qkv_bias": "attention_bias", "bias": "mlp_bias"},
    written_as=llama.LLAMA,
)
