"""Seed-OSS: a Llama with one key for the biases of q, k and v, and another for that of the output."""

from __future__ import annotations

from . import llama
from .base.family import Family
from .rules import flag

SEED_OSS = Family(
    "seed_oss",
    "SeedOssForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 155136, "intermediate_size": 27648, "num_hidden_layers": 64, "num_attention_heads": 80}
    | {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 524288, "attention_bias": True},
    (
        *llama.DECODER,
        *flag("attention_bias", "attention.qkv_bias"),
        *flag("attention_out_bias", "attention.out_bias"),
        *flag("mlp_bias", "mlp.bias"),
    ),
    [llama.NAMES],
    harmless=["residual_dropout"],
)
