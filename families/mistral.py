"""Mistral and Mixtral."""

from __future__ import annotations

from . import llama
from .base.family import Family
from .rules import ExpertLayers, Window

DEFAULTS = llama.DEFAULTS | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}

MISTRAL = Family(
    "mistral",
    "MistralForCausalLM",
    DEFAULTS | {"sliding_window": 4096},
    (*llama.DECODER, Window(listed=True)),
    [llama.NAMES],
    aliases=["ministral", "MinistralForCausalLM"],
)

MIXTRAL = Family(
    "mixtral",
    "MixtralForCausalLM",
    DEFAULTS | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2},
    (*llama.DECODER, Window(), ExpertLayers(("num_local_experts",))),
    [
        llama.NAMES.having(
            {
                "mlp.router": "block_sparse_moe.gate",
                "mlp.experts.gate": "block_sparse_moe.experts.{expert}.w1",
                "mlp.experts.up": "block_sparse_moe.experts.{expert}.w3",
                "mlp.experts.down": "block_sparse_moe.experts.{expert}.w2",
            }
        ),
        llama.STACKED_EXPERTS,
    ],
    harmless=["router_jitter_noise"],  # in training only
)
