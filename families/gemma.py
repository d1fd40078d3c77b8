"""Gemma 1 and 2, and the text model of Gemma 3."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.rope import Rope
from ..common.fields import Fields, count, number
from . import llama
from .base.family import Family
from .rules import ACTIVATIONS, FULL, SLIDING, Activation, Draft, Key, Rule, WholeHeads, Window
from .rules.rope import Rotary, write_scaling


class ScaledEmbedding:
    def read(self, fields: Fields, draft: Draft) -> None:
        draft["embedding.scale"] = draft["hidden_size"] ** 0.5

    def write(self, config: Config) -> Mapping[str, Any]:
        return {}


class QueryScalar:
    def read(self, fields: Fields, draft: Draft) -> None:
        scalar = fields.get("query_pre_attn_scalar", count)
        draft["attention.scale"] = None if scalar == draft.head_dim else scalar**-0.5

    def write(self, config: Config) -> Mapping[str, Any]:
        return {"query_pre_attn_scalar": round(config.layers[0].attention.score_scale ** -2)}


def gemma3_pattern(fields: Fields, layer: int) -> bool:
    period = fields.get("sliding_window_pattern", count, None) or fields.get("_sliding_window_pattern", count, 6)
    return (layer + 1) % period != 0


class TwoRopes:
    """Windowed layers have a rope of their own, which transformers 4 cannot scale."""

    window = Window(gemma3_pattern)

    def read(self, fields: Fields, draft: Draft) -> None:
        self.window.read(fields, draft)
        by_type, rotary = fields.section("rope_parameters"), Rotary()
        flat = [] if FULL in by_type or SLIDING in by_type else [by_type]
        full = rotary.rope(fields, [fields.section("rope_scaling"), by_type.section(FULL), *flat], "rope_theta", draft)
        local = rotary.rope(fields, [by_type.section(SLIDING)], "rope_local_base_freq", draft)
        sliding = self.window.sliding_layers(fields, draft["layers"])
        draft["attention.rope"] = lambda layer: local if sliding[layer] else full

    def write(self, config: Config) -> Mapping[str, Any]:
        attentions = [layer.attention for layer in config.layers]
        ropes = [attention.rope or Rope(1e4, attention.head_dim) for attention in attentions]
        sliding = [attention.window is not None for attention in attentions]
        if not any(sliding):  # A window as long as the context is none, and leaves only the rope to go by.
            highest = max(ropes, key=lambda rope: (rope.scaling is not None, rope.theta))
            sliding = [rope != highest for rope in ropes]
        by_kind = dict(zip(sliding, ropes, strict=True))
        full, local = by_kind.get(False, ropes[0]), by_kind.get(True, ropes[0])
        scaling = write_scaling(full.scaling, config.context)
        return {
            **self.window.write(config),
            "layer_types": [SLIDING if each else FULL for each in sliding],
            "rope_theta": full.theta,
            "rope_scaling": scaling,
            "rope_local_base_freq": local.theta,
            "rope_parameters": {
                FULL: (scaling or {"rope_type": "default"}) | {"rope_theta": full.theta},
                SLIDING: {"rope_type": "default", "rope_theta": local.theta},
            },
        }


def first_activation(fields: Fields) -> Fields:
    """Gemma 1's files say "gelu" and mean the tanh form, unless `hidden_activation` says otherwise."""
    stated = fields.raw("hidden_activation")
    if stated is None and fields.raw("hidden_act") != "gelu":
        return fields
    return Fields({**fields.values, "hidden_act": stated or "gelu_pytorch_tanh"}, fields.origin, asked=fields.asked)


def text_model(fields: Fields) -> Fields:
    return fields.section("text_config") if fields.raw("text_config") is not None else fields


BLOCK: tuple[Rule, ...] = (*llama.SHAPES, llama.RMS_NORM, *llama.ATTENTION_BIAS, ScaledEmbedding())
SANDWICH: tuple[Rule, ...] = (
    *BLOCK,
    Activation("hidden_activation"),
    QueryScalar(),
    WholeHeads(),
    Key("final_logit_softcapping", "head.soft_cap", number, optional=True),
)
DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 256000,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_activation": "gelu_pytorch_tanh",
}
LATER_DEFAULTS = (
    DEFAULTS
    | {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8}
    | {"num_key_value_heads": 4, "query_pre_attn_scalar": 256, "sliding_window": 4096}
)
NAMES = llama.NAMES.having(
    {
        "attn_out_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_out_norm": "post_feedforward_layernorm",
    }
)
VISION = r"(model\.)?(vision_tower|multi_modal_projector)\."

GEMMA = Family(
    "gemma",
    "GemmaForCausalLM",
    DEFAULTS
    | {"hidden_size": 3072, "intermediate_size": 24576, "num_hidden_layers": 28}
    | {"num_attention_heads": 16, "num_key_value_heads": 16},
    (*BLOCK, Activation("hidden_act", {"gelu_python": "gelu-erf"} | ACTIVATIONS), Rotary()),
    [llama.NAMES],
    {"norm.offset": True},
    upgrade=first_activation,
)

GEMMA2 = Family(
    "gemma2",
    "Gemma2ForCausalLM",
    LATER_DEFAULTS | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    (
        *SANDWICH,
        Key("attn_logit_softcapping", "attention.soft_cap", number, optional=True),
        Rotary(),
        Window(lambda fields, layer: layer % 2 == 0),
    ),
    [NAMES],
    {"norm.offset": True, "wiring.output_norms": True},
)

GEMMA3 = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    LATER_DEFAULTS
    | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    (*SANDWICH, TwoRopes()),
    [
        NAMES,
        replace(NAMES.having({"head": "language_model.lm_head"}), base="language_model.model.", left_out=VISION),
        replace(NAMES, base="model.language_model.", left_out=VISION),
    ],
    {"norm.offset": True, "wiring.output_norms": True, "attention.qk_norm": True},
    aliases=["gemma3", "Gemma3ForConditionalGeneration"],
    upgrade=text_model,
)
