"""Cohere 2 with experts. Its first layers may be dense, and then have a pattern of windows of their own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.experts import Experts
from ..canonical.parts.mlp import Mlp
from ..common.fields import Fields, boolean, count, integer, number
from . import cohere, deepseek, llama
from .base.family import Family
from .rules import FULL, SLIDING, Draft, ExpertLayers, MlpLayerTypes, SharedExperts, Window, dense_first
from .rules.keys import one_of

DENSE_PATTERN = "prefix_dense_sliding_window_pattern"


def _has_window(fields: Fields, layer: int) -> bool:
    dense = fields.get("first_k_dense_replace", integer)
    period, later_period = fields.get(DENSE_PATTERN, count), fields.get("sliding_window_pattern", count)
    return bool((layer + 1) % period if layer < dense else (layer - dense + 1) % later_period)


class EitherNorm:
    """With an `rms_norm_eps`, the norms are RMSNorms."""

    def read(self, fields: Fields, draft: Draft) -> None:
        if eps := fields.get("rms_norm_eps", number, None):
            draft["norm.kind"], draft["norm.eps"] = "rms", eps

    def write(self, config: Config) -> Mapping[str, Any]:
        norm = config.wiring.norm
        return {"rms_norm_eps": norm.eps if norm.kind == "rms" else None}


class Widths:
    """`intermediate_size` is the experts'."""

    def read(self, fields: Fields, draft: Draft) -> None:
        draft["experts.expert.width"] = width = draft["mlp.width"]
        draft["mlp.width"] = fields.get("prefix_dense_intermediate_size", count, width)

    def write(self, config: Config) -> Mapping[str, Any]:
        width = config.first(Experts).expert.width
        return {"intermediate_size": width, "prefix_dense_intermediate_size": config.first(Mlp).width}


class Routing:
    """It follows `SharedExperts`."""

    def read(self, fields: Fields, draft: Draft) -> None:
        draft["experts.router.score"] = score = one_of(fields, "expert_selection_fn", ("softmax", "sigmoid"))
        draft["experts.router.renormalize"] = fields.get("norm_topk_prob", boolean, False) or score == "softmax"
        strategy = one_of(fields, "shared_expert_combination_strategy", ("sum", "average"))
        draft["experts.averages"] = strategy == "average" and bool(draft.get("experts.shared.width"))

    def write(self, config: Config) -> Mapping[str, Any]:
        experts = config.first(Experts)
        return {
            "expert_selection_fn": experts.router.score,
            "norm_topk_prob": experts.router.renormalize,
            "shared_expert_combination_strategy": "average" if experts.averages else "sum",
        }


class WindowsAndRope:
    """Layers with a window have rope, and so have the dense ones if their pattern is 1. It follows `MlpLayerTypes`."""

    WINDOW = Window(_has_window)

    def read(self, fields: Fields, draft: Draft) -> None:
        self.WINDOW.read(fields, draft)
        rope, window, experts = draft["attention.rope"], draft["attention.window"], draft["experts.count"]
        in_dense = fields.get(DENSE_PATTERN, count) == 1
        draft["attention.rope"] = lambda layer: rope if window(layer) or (in_dense and not experts(layer)) else None

    def write(self, config: Config) -> Mapping[str, Any]:
        in_dense = all(layer.attention.rope for layer in config.layers if not layer.experts)
        is_sliding = [
            layer.attention.window if in_dense and not layer.experts else layer.attention.rope
            for layer in config.layers
        ]
        types = [SLIDING if each else FULL for each in is_sliding]
        return {**self.WINDOW.write(config), "layer_types": types, DENSE_PATTERN: 1 if in_dense else 2}


COHERE2_MOE = Family(
    "cohere2_moe",
    "Cohere2MoeForCausalLM",
    cohere.DEFAULTS
    | {"head_dim": 128, "rms_norm_eps": None, "sliding_window": 4096, "sliding_window_pattern": 4, DENSE_PATTERN: 1}
    | {"num_experts": 8, "num_experts_per_tok": 2, "num_shared_experts": 0, "first_k_dense_replace": 0}
    | {"expert_selection_fn": "softmax", "norm_topk_prob": True, "shared_expert_combination_strategy": "average"},
    (
        *cohere.RULES,
        EitherNorm(),
        ExpertLayers(("num_experts",)),
        Widths(),
        SharedExperts("num_shared_experts", optional=True),
        Routing(),
        MlpLayerTypes(dense_first),
        WindowsAndRope(),
    ),
    [
        replace(names, steps=cohere.NAMES.steps, adapt=deepseek.without_drafting_layer).having(
            llama.shared_expert("mlp.shared_experts")
        )
        for names in (llama.SEPARATE_EXPERTS, llama.STACKED_EXPERTS)
    ],
    cohere.FIXED,
)
