"""Qwen 2 and 2.5, Qwen 3, and Qwen 3 with experts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.experts import Experts
from ..canonical.parts.mlp import Mlp
from ..common.fields import Fields, boolean, count, integer, list_of
from . import llama
from .base.family import Family
from .rules import Draft, ExpertLayers, Window


class SparseLayers:
    """Which layers have the experts, and how wide those are. The others are dense."""

    def read(self, fields: Fields, draft: Draft) -> None:
        step, dense = fields.get("decoder_sparse_step", count), fields.get("mlp_only_layers", list_of(integer), ())
        total = draft["experts.count"]
        draft["experts.count"] = lambda layer: total if layer not in dense and (layer + 1) % step == 0 else None
        draft["experts.expert.width"] = fields.get("moe_intermediate_size", count)
        draft["experts.router.renormalize"] = fields.get("norm_topk_prob", boolean)

    def write(self, config: Config) -> Mapping[str, Any]:
        experts, dense = config.find(Experts), config.first(Mlp)
        return {
            "intermediate_size": dense.width,
            "moe_intermediate_size": (experts.expert if experts else dense).width,
            "norm_topk_prob": bool(experts and experts.router.renormalize),
            "decoder_sparse_step": 1,
            "mlp_only_layers": [index for index, layer in enumerate(config.layers) if not layer.experts],
        }


DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
LATE_WINDOW = Window(lambda fields, i: i >= fields.get("max_window_layers", integer), switch="use_sliding_window")

QWEN2 = Family(
    "qwen2", "Qwen2ForCausalLM", DEFAULTS, (*llama.DECODER, LATE_WINDOW), [llama.NAMES], {"attention.qkv_bias": True}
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
        ExpertLayers(("num_experts", "num_local_experts")),
        SparseLayers(),
    ),
    [llama.SEPARATE_EXPERTS, llama.STACKED_EXPERTS],
    {"attention.qk_norm": True},
)
