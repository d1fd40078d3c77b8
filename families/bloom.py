"""BLOOM: ALiBi, and a norm on the embeddings."""

from __future__ import annotations

from dataclasses import replace

from . import gpt_neox
from .base.family import Family
from .rules import ALL_BIASES, LAYER_NORM_AND_NO_GATE, Requires, WholeHeads, epsilon, sizes

NAMES = replace(
    gpt_neox.fused_layer("self_attention").having(
        {"embed": "word_embeddings", "embed_norm": "word_embeddings_layernorm", "final_norm": "ln_f"}
    ),
    base="transformer.",
    layer="h.{}.",
)

BLOOM = Family(
    "bloom",
    "BloomForCausalLM",
    {"vocab_size": 250880, "hidden_size": 64, "n_layer": 2, "n_head": 8, "layer_norm_epsilon": 1e-5}
    | {"tie_word_embeddings": True, "seq_length": 2048},  # transformers sets no limit. It was trained with this one.
    (
        *sizes("hidden_size", "n_layer", "n_head", "seq_length"),
        epsilon("layer_norm_epsilon"),
        Requires("apply_residual_connection_post_layernorm", False),
        WholeHeads(),
    ),
    [NAMES],
    LAYER_NORM_AND_NO_GATE
    | ALL_BIASES
    | {"mlp.activation": "gelu-tanh", "attention.alibi": True, "embedding.norm": True},
    harmless=["slow_but_exact"],  # another order of summing
    synonyms={"n_embed": "hidden_size", "num_hidden_layers": "n_layer", "num_attention_heads": "n_head"}
    | {"max_position_embeddings": "seq_length"},
)
