"""Experts, their router, and the layers that have them."""

from __future__ import annotations

from ...canonical.parts.base import Op
from ...canonical.parts.experts import Experts
from ...canonical.parts.mlp import Mlp
from ...common.errors import UnsupportedError
from ...common.fields import boolean, count, integer
from ...families.rules import Draft
from .file import ModelFile, Rule


def experts(file: ModelFile, draft: Draft) -> None:
    """They are as wide as the MLP would be."""
    if total := file.keys.get("expert_count", integer, 0):
        draft["experts.count"], draft["experts.active"] = total, file.by_layer("expert_used_count")
        if (groups := file.keys.get("expert_group_count", integer, 1)) > 1:
            draft["experts.router.groups"] = groups
            draft["experts.router.active_groups"] = file.keys.get("expert_group_used_count", count)


def narrow_experts(file: ModelFile, draft: Draft) -> None:
    experts(file, draft)
    usual = file.largest("feed_forward_length", 0) // max(1, file.largest("expert_used_count", 0))
    draft["experts.expert.width"] = file.largest("expert_feed_forward_length", usual)


def shared_expert(file: ModelFile, draft: Draft) -> None:
    if file.has("ffn_up_shexp.weight"):
        usual = file.largest("feed_forward_length", 0)
        draft["experts.shared.width"] = file.keys.get("expert_shared_feed_forward_length", count, usual)


def scores(file: ModelFile, draft: Draft) -> None:
    by_number = {0: draft.get("experts.router.score"), 1: "softmax", 2: "sigmoid", 4: "sqrt-softplus"}
    if (function := file.keys.get("expert_gating_func", integer, 0)) not in by_number:
        raise UnsupportedError(f"{file.origin} has the unknown expert_gating_func {function}.")
    draft["experts.router.score"] = by_number[function]
    draft["experts.router.selection_bias"] = file.has("exp_probs_b.bias")


def routing(file: ModelFile, draft: Draft) -> None:
    scores(file, draft)
    draft["experts.router.renormalize"] = file.keys.get("expert_weights_norm", boolean, False)
    draft["experts.router.scale"] = file.switch("expert_weights_scale")


def sigmoid_in_glm_flash(file: ModelFile, draft: Draft) -> None:
    """Early files of GLM-4.7-Flash name no scores, so llama.cpp knows it by its sizes."""
    if file.layers in (47, 48) and draft["embedding.vocab_size"] == 154880:
        draft["experts.router.score"] = "sigmoid"


def mellum_routing(file: ModelFile, draft: Draft) -> None:
    scores(file, draft)
    draft["experts.router.renormalize"] = file.keys.get("expert_weights_norm", boolean, True)


def ernie_layers(file: ModelFile, draft: Draft) -> None:
    dense, step = (
        file.keys.get("leading_dense_block_count", integer, 0),
        file.keys.get("interleave_moe_layer_step", count),
    )
    total = file.keys.get("expert_count", count)
    draft["experts.count"] = lambda layer: total if layer >= dense and (layer + 1) % step == 0 else None
    draft["experts.router.selection_bias"] = file.has("exp_probs_b.bias")


def latent_experts(file: ModelFile, draft: Draft) -> None:
    draft["experts.latent"] = file.keys.get("moe_latent_size", integer, 0) or None


def dense_layers_first(mixer: type[Op]) -> Rule:
    def rule(file: ModelFile, draft: Draft) -> None:
        dense = file.keys.get("leading_dense_block_count", integer, 0)
        draft["ops"] = lambda layer: (mixer, Mlp if layer < dense else Experts)
        if shared := file.keys.get("expert_shared_count", integer, 0):
            draft["experts.shared.width"] = shared * draft["experts.expert.width"]

    return rule
