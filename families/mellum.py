"""Mellum 2: Qwen 3 with experts, and with a rope of their own for the layers that have a window."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..canonical.config import Config
from . import llama
from .base.family import Family
from .rules import ExpertLayers, Key, MlpLayerTypes, Window, flag
from .rules.rope_by_layer import TwoRopes


class RopesByLayerType(TwoRopes):
    """transformers knows no older spelling for this family, and would take `rope_scaling` for all of them."""

    def write(self, config: Config) -> Mapping[str, Any]:
        older = ("rope_theta", "rope_scaling", self.local_key)
        return {key: value for key, value in super().write(config).items() if key not in older}


MELLUM = Family(
    "mellum",
    "MellumForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 98304, "hidden_size": 2304, "intermediate_size": 7168, "num_hidden_layers": 28}
    | {"num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 131072, "sliding_window": 1024}
    | {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 896, "norm_topk_prob": True}
    | {"rope_theta": 5e5, "rope_local_base_freq": 1e4},
    (
        *llama.ALL_BUT_ROPE,
        *llama.ATTENTION_BIAS,
        RopesByLayerType(Window(lambda fields, layer: False), "rope_local_base_freq"),
        ExpertLayers(("num_experts",)),
        Key("moe_intermediate_size", "experts.expert.width"),
        *flag("norm_topk_prob", "experts.router.renormalize", null=False),
        MlpLayerTypes(lambda fields, layers: [True] * layers),
    ),
    [replace(names, left_out=r"(model\.)?mtp[._]") for names in (llama.SEPARATE_EXPERTS, llama.STACKED_EXPERTS)],
    {"attention.qk_norm": True},
    harmless=["num_mtp_layers", "mtp_layer_types", "mtp_mlp_layer_types"],
    synonyms={"num_local_experts": "num_experts", "num_mtp_layers": "num_nextn_predict_layers"},
)
