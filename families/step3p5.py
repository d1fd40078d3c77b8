"""Step 3.5 and 3.7: a gate on each attention head, more heads in the windowed layers, and clamps in the last MLPs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.experts import Experts
from ..canonical.parts.rope import Rope, rotary_share
from ..common.errors import InputError, UnsupportedError
from ..common.fields import Fields, count, integer, list_of, number
from . import deepseek, llama
from .base.family import Family
from .base.wrapper import WITHIN, Place, Wrapper
from .rules import FULL, SLIDING, Draft, ExpertLayers, Key, MlpLayerTypes, OnlyWith, Requires, Rotary, changed
from .rules.experts import SIGMOID_SCORES, by_frequency
from .rules.keys import Written
from .rules.rope_scaling import SHARE, write_scaling
from .rules.window import layer_types

DRAFTING_LAYERS = 3
LISTS = ("layer_types", "mlp_layer_types", "moe_layer_freq")


def without_drafting_entries(fields: Fields) -> Fields:
    """StepFun's lists go on through the layers that draft tokens."""
    layers = fields.get("num_hidden_layers", count, 45)
    lists = {key: listed[:layers] for key in LISTS if isinstance(listed := fields.raw(key), list)}
    return changed(fields, lists)


def number_for_each_layer(fields: Fields, key: str, layers: int, usual: float) -> Sequence[float]:
    """One number stands for all layers, and null for the `usual` one."""
    listed = fields.get(key, list_of(lambda value: usual if value is None else number(value)), ()) or (usual,)
    if 1 < len(listed) < layers:
        raise InputError(f"{fields.origin}: {key} ends before the last layer. Correct it with --set.")
    return listed * layers if len(listed) == 1 else listed


class LayerKinds:
    """Windowed layers have their own count of heads, and a rope that is never scaled."""

    def read(self, fields: Fields, draft: Draft) -> None:
        layers, heads = draft["layers"], draft["attention.heads"]
        types = layer_types(fields, layers, SLIDING, FULL) or [FULL] * layers
        window, local_heads = fields.get("sliding_window", count, None), self._local_heads(fields, draft)
        ropes = self._ropes(fields, draft, types)
        scalar = fields.get("query_pre_attn_scalar", count, draft.head_dim)
        draft["attention.scale"] = None if scalar == draft.head_dim else scalar**-0.5
        draft["attention.head_dim"] = draft.head_dim
        draft["attention.heads"] = lambda layer: local_heads if types[layer] == SLIDING else heads
        draft["attention.window"] = lambda layer: window if types[layer] == SLIDING else None
        draft["attention.rope"] = lambda layer: ropes[layer]

    def _local_heads(self, fields: Fields, draft: Draft) -> int:
        other, by_layer = fields.section("attention_other_setting"), fields.section("per_layer_config")
        usual = other.get("num_attention_heads", count, draft["attention.heads"])
        heads: int = fields.get("num_sliding_attention_heads", count, usual)
        same = {"num_attention_groups": draft["attention.kv_heads"], "head_dim": draft.head_dim}
        repeats = all(each in ({}, {"num_attention_heads": heads}) for each in by_layer.values.values())
        if not repeats or any(other.get(key, count, value) != value for key, value in same.items()):
            raise UnsupportedError(f"{fields.origin}: its layers differ in more than their count of query heads.")
        return heads

    def _ropes(self, fields: Fields, draft: Draft, types: list[str]) -> list[Rope]:
        by_type, scaling = fields.section("rope_parameters"), fields.section("rope_scaling")
        thetas = number_for_each_layer(fields, "rope_theta", len(types), 1e4)
        shares = number_for_each_layer(fields, "partial_rotary_factors", len(types), 1.0)
        is_gathered = all(kind in by_type for kind in types)
        outer, ropes = changed(fields, {"rope_theta": None, SHARE: None}), []
        for kind, theta, share in zip(types, thetas, shares, strict=False):
            own = changed(scaling if kind == FULL else Fields({}, fields.origin), {"rope_theta": theta, SHARE: share})
            section = by_type.section(kind) if is_gathered else own
            ropes.append(Rotary(partial=True).rope(outer, [section], "rope_theta", draft))
        return ropes

    def write(self, config: Config) -> Mapping[str, Any]:
        attentions = [layer.attention for layer in config.layers]
        full = next((each for each in attentions if not each.window), attentions[0])
        local = next((each for each in attentions if each.window), full)
        ropes = [each.rope or Rope(1e4, each.head_dim) for each in attentions]
        if len({(each.window, each.rope) for each in attentions}) > len({each.window for each in attentions}):
            raise UnsupportedError("transformers has one rope for each type of layer.")
        sizes = {"num_attention_groups": full.kv_heads, "head_dim": full.head_dim}
        return {
            **sizes,
            "num_attention_heads": full.heads,
            "attention_other_setting": sizes | {"attention_type": SLIDING, "num_attention_heads": local.heads},
            "query_pre_attn_scalar": round(full.score_scale**-2),
            "layer_types": [SLIDING if each.window else FULL for each in attentions],
            "sliding_window": local.window,
            "rope_theta": [rope.theta for rope in ropes],
            "partial_rotary_factors": [rotary_share(rope.dims, full.head_dim) for rope in ropes],
            "rope_scaling": write_scaling(full.rope.scaling if full.rope else None, config.context),
        }


class Limits:
    """A dense MLP has the limit of the shared experts. 0 is none."""

    def read(self, fields: Fields, draft: Draft) -> None:
        routed = number_for_each_layer(fields, "swiglu_limits", draft["layers"], 0)
        shared = number_for_each_layer(fields, "swiglu_limits_shared", draft["layers"], 0)
        is_dense = [not draft["experts.count"](layer) for layer in range(draft["layers"])]
        dense = [limit * is_dense[layer] for layer, limit in enumerate(shared[: draft["layers"]])]
        for part, limits in (("mlp", dense), ("experts.expert", routed), ("experts.shared", shared)):
            draft[f"{part}.limit"] = lambda layer, limits=limits: limits[layer] or None
            draft[f"{part}.limits_activation"] = lambda layer, limits=limits: bool(limits[layer])

    def write(self, config: Config) -> Mapping[str, Any]:
        shared = [(layer.experts and layer.experts.shared) or layer.mlp for layer in config.layers]
        return {
            "swiglu_limits": [(layer.experts and layer.mlp.limit) or 0.0 for layer in config.layers],
            "swiglu_limits_shared": [mlp.limit or 0.0 for mlp in shared],
        }


def listed_sparse_layers(config: Config) -> str:
    return ",".join(str(index) for index, layer in enumerate(config.layers) if layer.experts)


def sparse_layers(fields: Fields, layers: int) -> list[bool]:
    def numbers(value: Any) -> tuple[int, ...]:
        return list_of(integer)(value.replace(",", " ").split() if isinstance(value, str) else value)

    listed = fields.get("moe_layers_enum", numbers, None)
    return by_frequency(dense=3)(fields, layers) if listed is None else [layer in listed for layer in range(layers)]


GATE = {"attn.head_gate": "self_attn.g_proj"}
PUBLISHED = llama.NAMES.having(
    {
        **GATE,
        "mlp.router": "moe.gate",
        "mlp.selection.bias": "moe.router_bias",
        **{f"mlp.experts.{name}.weight": f"moe.{name}_proj.weight" for name in ("gate", "up", "down")},
        **llama.shared_expert("share_expert"),
    }
)
ONE_BY_ONE = PUBLISHED.having(
    {f"mlp.experts.{name}.weight": f"moe.experts.{{expert}}.{name}_proj.weight" for name in ("gate", "up", "down")}
)
"""Quantised experts are a module for each matrix."""
NAMES = [
    replace(names, adapt=functools.partial(deepseek.without_drafting_layer, count=DRAFTING_LAYERS))
    for names in (PUBLISHED, ONE_BY_ONE, deepseek.EXPERT_NAMES[1].having(GATE))
]
TOWERS = r"(model\.)?(vision_model|vit_large_projector|multi_modal_projector)\."
WITH_VISION = Wrapper("step3p7", "Step3p7ForConditionalGeneration", (Place("model.", "lm_head"), WITHIN), TOWERS)

STEP3P5 = Family(
    "step3p5",
    "Step3p5ForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 128815, "intermediate_size": 11264, "num_hidden_layers": 45, "max_position_embeddings": 128000}
    | {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
    | {"n_routed_experts": 288, "num_experts_per_tok": 8, "moe_intermediate_size": 1280, "share_expert_dim": 1280}
    | {"moe_router_scaling_factor": 1.0},
    (
        *llama.SHAPES,
        llama.RMS_NORM,
        *llama.ATTENTION_BIAS,
        LayerKinds(),
        ExpertLayers(("n_routed_experts",)),
        MlpLayerTypes(sparse_layers),
        OnlyWith(
            Experts,
            (
                Key("moe_intermediate_size", "experts.expert.width"),
                Key("share_expert_dim", "experts.shared.width"),
                Key("moe_router_scaling_factor", "experts.router.scale", number),
                # StepFun's spellings, which its code and servers read.
                Written("moe_num_experts", lambda config: config.first(Experts).count),
                Written("moe_top_k", lambda config: config.first(Experts).active),
                Written("moe_layers_enum", listed_sparse_layers),
            ),
        ),
        Limits(),
        Requires("mlp_bias", False),
        Requires("gating", True, also=["per-head"]),
        # transformers ignores these, and StepFun's code does not.
        *(Requires(key, True, written=True) for key in ("use_head_wise_attn_gate", "use_moe_router_bias")),
        Requires("norm_expert_weight", True, written=True),
        Requires("moe_router_activation", "sigmoid", written=True),
        Requires("yarn_only_types", [FULL], written=True),
        Requires("use_rope_layers", []),
    ),
    [*(replace(names, left_out=TOWERS) for names in NAMES), *WITH_VISION.with_wrapped(*NAMES)[-len(NAMES) :]],
    SIGMOID_SCORES | {"norm.offset": True, "attention.qk_norm": True, "attention.head_gate": True},
    upgrade=without_drafting_entries,
    ships_code=True,
    harmless=["hidden_act", "mtp_layer_types", "mtp_mlp_layer_types", "num_mtp_layers"],  # The first is overwritten.
    synonyms={
        **dict.fromkeys(("num_local_experts", "moe_num_experts"), "n_routed_experts"),
        "num_attention_groups": "num_key_value_heads",
        "moe_top_k": "num_experts_per_tok",
        "share_expert_dims": "share_expert_dim",
    },
    wrapper=WITH_VISION,
)
