"""Qwen 2, 2.5 and 3, dense and with experts."""

from __future__ import annotations

from ..common.fields import Fields, integer
from . import llama
from .base.family import Family
from .rules import ExpertLayers, Key, SparseLayers, Window, flag

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
LATE_WINDOW = Window(lambda fields, i: i >= fields.get("max_window_layers", integer), switch="use_sliding_window")
EXPERTS = ExpertLayers(("num_experts",))
GATED_SHARED_EXPERT = llama.shared_expert("mlp.shared_expert") | {"mlp.shared_gate": "mlp.shared_expert_gate"}
SHARED_WIDTH = Key("shared_expert_intermediate_size", "experts.shared.width")

QWEN2 = Family(
    "qwen2", "Qwen2ForCausalLM", DEFAULTS, (*llama.DECODER, LATE_WINDOW), [llama.NAMES], {"attention.qkv_bias": True}
)


def every_second_early_layer(fields: Fields, layer: int) -> bool:
    return layer % 2 == 0 and layer < fields.get("max_window_layers", integer)


QWEN2_MOE = Family(
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    DEFAULTS
    | {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24, "qkv_bias": True}
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "num_experts": 60, "num_experts_per_tok": 4}
    | {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632}
    | {"norm_topk_prob": False, "decoder_sparse_step": 1},
    (
        *llama.DECODER,
        *flag("qkv_bias", "attention.qkv_bias"),
        Window(every_second_early_layer, switch="use_sliding_window"),
        EXPERTS,
        SparseLayers(),
        SHARED_WIDTH,
    ),
    [names.having(GATED_SHARED_EXPERT) for names in (llama.SEPARATE_EXPERTS, llama.STACKED_EXPERTS)],
    {"experts.shared_gate": True},
)

QWEN3 = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    DEFAULTS | {"head_dim": 128},
    (*llama.DECODER, *llama.ATTENTION_BIAS, LATE_WINDOW),
    [llama.NAMES],
    {"attention.qk_norm": True},
)

QWEN3_MOE = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    DEFAULTS
    | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"norm_topk_prob": False, "decoder_sparse_step": 1},
    (
        *llama.DECODER,
        *llama.ATTENTION_BIAS,
        Window(switch="use_sliding_window"),
        EXPERTS,
        SparseLayers(),
    ),
    [llama.SEPARATE_EXPERTS, llama.STACKED_EXPERTS],
    {"attention.qk_norm": True},
    synonyms={"num_local_experts": "num_experts"},
)
