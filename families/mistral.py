"""Mistral, Ministral and Mixtral, and Mistral 3, which adds vision to a dense one."""

from __future__ import annotations

from dataclasses import replace

from . import llama
from .base.family import Family
from .base.wrapper import BESIDE, WITHIN, Wrapper
from .rules import ExpertLayers, Window

DEFAULTS = llama.DEFAULTS | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
WITH_VISION = Wrapper("mistral3", "Mistral3ForConditionalGeneration", (BESIDE, WITHIN), llama.VISION_TOWER, tied=True)
EXPERT_NAMES = llama.NAMES.having(
    {
        "mlp.router": "block_sparse_moe.gate",
        "mlp.experts.gate": "block_sparse_moe.experts.{expert}.w1",
        "mlp.experts.up": "block_sparse_moe.experts.{expert}.w3",
        "mlp.experts.down": "block_sparse_moe.experts.{expert}.w2",
    }
)

MISTRAL = Family(
    "mistral",
    "MistralForCausalLM",
    DEFAULTS | {"sliding_window": 4096},
    (*llama.DECODER, Window(listed=True)),
    WITH_VISION.with_wrapped(llama.NAMES),
    wrapper=WITH_VISION,
)

MINISTRAL = replace(
    MISTRAL,
    model_type="ministral",
    architecture="MinistralForCausalLM",
    rules=(*llama.DECODER, Window(lambda fields, layer: True)),
)
"""Mistral's class ignores `layer_types`, so transformers reads a Mistral that has them as this."""

MIXTRAL = Family(
    "mixtral",
    "MixtralForCausalLM",
    DEFAULTS | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2},
    (*llama.DECODER, Window(), ExpertLayers(("num_local_experts",))),
    [EXPERT_NAMES, llama.STACKED_EXPERTS],
    synonyms={"num_experts": "num_local_experts"},
    harmless=["router_jitter_noise"],  # in training only
)
