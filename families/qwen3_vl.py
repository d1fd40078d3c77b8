"""Qwen3-VL, whose language model is Qwen 3: on text, the three axes of its rope have the same position."""

from __future__ import annotations

from dataclasses import replace

from . import llama, qwen
from .base.family import Family
from .base.wrapper import WITHIN, Wrapper
from .naming.steps import Transpose
from .rules import Requires, Rotary, Rule, SparseLayers

RULES: tuple[Rule, ...] = (
    *llama.ALL_BUT_ROPE,
    Rotary(harmless=("mrope_section", "mrope_interleaved")),
    *llama.ATTENTION_BIAS,
)
DEFAULTS = qwen.DEFAULTS | {"max_position_embeddings": 128000, "rope_theta": 5e5}

WITH_VISION = Wrapper("qwen3_vl", "Qwen3VLForConditionalGeneration", [WITHIN], r"(model\.)?visual\.")
QWEN3_VL = Family(
    "qwen3_vl_text",
    qwen.QWEN3.architecture,
    DEFAULTS | {"head_dim": 128},
    RULES,
    WITH_VISION.with_wrapped(llama.NAMES),
    qwen.QWEN3.fixed,
    wrapper=WITH_VISION,
    written_as=qwen.QWEN3,
)

PUBLISHED_EXPERTS = llama.STACKED_EXPERTS.having({}, Transpose(("mlp.experts.gate", "mlp.experts.down")))
"""Only their shapes tell them from the stacks of transformers 5."""
MOE_WITH_VISION = replace(WITH_VISION, model_type="qwen3_vl_moe", architecture="Qwen3VLMoeForConditionalGeneration")
QWEN3_VL_MOE = Family(
    "qwen3_vl_moe_text",
    qwen.QWEN3_MOE.architecture,
    DEFAULTS
    | {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24, "tie_word_embeddings": True}
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "num_experts": 60, "num_experts_per_tok": 4}
    | {"moe_intermediate_size": 1408, "norm_topk_prob": True, "decoder_sparse_step": 1},
    (*RULES, qwen.EXPERTS, SparseLayers(), Requires("norm_topk_prob", True)),  # transformers ignores that key.
    MOE_WITH_VISION.with_wrapped(llama.SEPARATE_EXPERTS, PUBLISHED_EXPERTS, llama.STACKED_EXPERTS),
    qwen.QWEN3_MOE.fixed,
    synonyms=qwen.QWEN3_MOE.synonyms,
    wrapper=MOE_WITH_VISION,
    written_as=qwen.QWEN3_MOE,
)
