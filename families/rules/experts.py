"""Rules for mixtures of experts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...canonical.config import Config
from ...canonical.parts.experts import Experts
from ...common.fields import Fields, count, integer, number
from .draft import Draft
from .keys import Key, Requires, Rule, flag


@dataclass(frozen=True)
class ExpertLayers:
    """Routed experts in every layer. `count` lists the spellings of their number: the first is the one written."""

    count: tuple[str, ...]

    def read(self, fields: Fields, draft: Draft) -> None:
        given = [name for name in self.count if fields.raw(name) is not None]
        draft["experts.count"] = fields.get((given or self.count)[-1], integer)
        draft["experts.active"] = fields.get("num_experts_per_tok", count)

    def write(self, config: Config) -> Mapping[str, Any]:
        experts = config.find(Experts)
        return {self.count[0]: experts.count if experts else 1, "num_experts_per_tok": experts.active if experts else 1}


@dataclass(frozen=True)
class WithExperts:
    """Rules whose keys are written only for a model that has experts."""

    rules: tuple[Rule, ...]

    def read(self, fields: Fields, draft: Draft) -> None:
        for rule in self.rules:
            rule.read(fields, draft)

    def write(self, config: Config) -> Mapping[str, Any]:
        rules = self.rules if config.find(Experts) else ()
        return {key: value for rule in rules for key, value in rule.write(config).items()}


class _SigmoidScores:
    def read(self, fields: Fields, draft: Draft) -> None:
        draft["experts.router.score"] = "sigmoid"
        draft["experts.router.selection_bias"] = True

    def write(self, config: Config) -> Mapping[str, Any]:
        return {}


def grouped_sigmoid_routing(*more: Rule) -> Rule:
    """DeepSeek V3's experts, under the keys that other families took over from it, and `more` rules for them."""
    return WithExperts(
        (
            ExpertLayers(("n_routed_experts", "num_local_experts")),
            Key("moe_intermediate_size", "experts.expert.width"),
            _SigmoidScores(),
            Requires("scoring_func", "sigmoid"),
            Requires("topk_method", "noaux_tc"),
            Key("n_group", "experts.router.groups"),
            Key("topk_group", "experts.router.active_groups"),
            Key("routed_scaling_factor", "experts.router.scale", number),
            *flag("norm_topk_prob", "experts.router.renormalize", null=False),
            *more,
        )
    )
