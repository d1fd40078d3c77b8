"""Rules for mixtures of experts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ...canonical.config import Config
from ...canonical.parts.experts import Experts
from ...canonical.parts.mlp import Mlp
from ...common.errors import InputError
from ...common.fields import Fields, boolean, count, integer, list_of, number
from .draft import Draft
from .groups import OnlyWith
from .keys import Key, Requires, Rule, flag
from .window import flag_for_each_layer, word_for_each_layer

SIGMOID_SCORES: dict[str, Any] = {"experts.router.score": "sigmoid", "experts.router.selection_bias": True}


@dataclass(frozen=True)
class ExpertLayers:
    """Routed experts in every layer. `count` lists the spellings of their number: the first is the one written."""

    count: tuple[str, ...]
    active: str = "num_experts_per_tok"

    def read(self, fields: Fields, draft: Draft) -> None:
        given = [name for name in self.count if fields.raw(name) is not None]
        draft["experts.count"] = fields.get((given or self.count)[-1], integer)
        draft["experts.active"] = fields.get(self.active, count)

    def write(self, config: Config) -> Mapping[str, Any]:
        experts = config.find(Experts)
        return {self.count[0]: experts.count if experts else 1, self.active: experts.active if experts else 1}


class SparseLayers:
    """Which layers have the experts, and how wide those are, under Qwen's keys. The others are dense."""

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


@dataclass(frozen=True)
class DenseLayersFirst:
    """It follows the rule that counts the experts."""

    name: str = "first_k_dense_replace"

    def read(self, fields: Fields, draft: Draft) -> None:
        dense, total = fields.get(self.name, integer), draft["experts.count"]
        if dense < draft["layers"] and total < 1:
            raise InputError(f"{fields.origin} has layers for experts, but {total} experts. Correct it with --set.")
        draft["experts.count"] = lambda layer: None if layer < dense else total

    def write(self, config: Config) -> Mapping[str, Any]:
        return {self.name: sum(layer.experts is None for layer in config.layers)}


@dataclass(frozen=True)
class MlpLayerTypes:
    """`mlp_layer_types`, which calls each layer dense or sparse. It follows the rule that counts the experts."""

    otherwise: Callable[[Fields, int], list[bool]]
    """Which of so many layers are sparse in a config without that key."""

    def read(self, fields: Fields, draft: Draft) -> None:
        types = word_for_each_layer(fields, "mlp_layer_types", draft["layers"], "dense", "sparse")
        sparse = [kind == "sparse" for kind in types] if types else self.otherwise(fields, draft["layers"])
        total = draft["experts.count"]
        if any(sparse) and total < 1:
            raise InputError(f"{fields.origin} has layers for experts, but {total} experts. Correct it with --set.")
        draft["experts.count"] = lambda layer: total if sparse[layer] else None

    def write(self, config: Config) -> Mapping[str, Any]:
        """With the older key that servers read."""
        sparse = [int(layer.experts is not None) for layer in config.layers]
        older = DenseLayersFirst().write(config) if self.otherwise is dense_first else {"moe_layer_freq": sparse}
        return {"mlp_layer_types": ["sparse" if each else "dense" for each in sparse], **older}


def dense_first(fields: Fields, layers: int) -> list[bool]:
    """For `MlpLayerTypes`: by `first_k_dense_replace`."""
    dense = fields.get("first_k_dense_replace", integer)
    return [layer >= dense for layer in range(layers)]


def by_frequency(dense: int) -> Callable[[Fields, int], list[bool]]:
    """For `MlpLayerTypes`: by the list `moe_layer_freq`, and without that all but the first `dense` layers."""

    def sparse(fields: Fields, layers: int) -> list[bool]:
        return flag_for_each_layer(fields, "moe_layer_freq", layers) or [layer >= dense for layer in range(layers)]

    return sparse


@dataclass(frozen=True)
class SharedExperts:
    """Several shared experts are one MLP that is as many times as wide."""

    name: str = "n_shared_experts"
    optional: bool = False
    """Whether there may be none."""

    def read(self, fields: Fields, draft: Draft) -> None:
        if shared := fields.get(self.name, integer if self.optional else count):
            draft["experts.shared.width"] = shared * draft["experts.expert.width"]

    def write(self, config: Config) -> Mapping[str, Any]:
        experts = config.first(Experts)
        return {self.name: experts.shared.width // experts.expert.width if experts.shared else 0}


class _SigmoidScores(Rule):
    def read(self, fields: Fields, draft: Draft) -> None:
        for path, value in SIGMOID_SCORES.items():
            draft[path] = value


def grouped_sigmoid_routing(*more: Rule, count: str = "n_routed_experts") -> Rule:
    """DeepSeek V3's experts, under the keys that other families took over from it, and `more` rules for them."""
    return OnlyWith(
        Experts,
        (
            ExpertLayers((count,)),
            Key("moe_intermediate_size", "experts.expert.width"),
            _SigmoidScores(),
            Requires("scoring_func", "sigmoid"),
            Requires("topk_method", "noaux_tc"),
            Key("n_group", "experts.router.groups"),
            Key("topk_group", "experts.router.active_groups"),
            Key("routed_scaling_factor", "experts.router.scale", number),
            *flag("norm_topk_prob", "experts.router.renormalize", null=False),
            *more,
        ),
    )
