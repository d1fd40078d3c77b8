"""Youtu-LLM: DeepSeek V3 without experts."""

from __future__ import annotations

from . import deepseek
from .base.family import Family
from .rules import Requires

YOUTU = Family(
    "youtu",
    "YoutuForCausalLM",
    deepseek.LATENT_DEFAULTS
    | {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16}
    | {"num_key_value_heads": 16, "max_position_embeddings": 131072, "tie_word_embeddings": True},
    (*deepseek.DECODER, Requires("rope_interleave", True)),
    deepseek.NAMES[:1],
    deepseek.FIXED,
    ships_code=True,
    harmless=["embedding_initializer_range"],
)
