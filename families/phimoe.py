"""Phi-3.5-MoE: Mixtral's experts, picked by the sparse mixer, between LayerNorms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.rope import LongRopeScaling
from ..common.errors import UnsupportedError
from ..common.fields import Fields, number
from . import llama, mistral
from .base.family import Family
from .rules import Draft, ExpertLayers, Key, Requires, Rotary, Window, flag, positive
from .rules.rope import rope_sections, scaling_section, with_scaling_keys
from .rules.rope_scaling import ORIGINAL


class StatedMagnitude(Rotary):
    """This family states the factor on cos and sin, once for short sequences and once for long ones."""

    KEYS = ("short_mscale", "long_mscale")

    def read(self, fields: Fields, draft: Draft) -> None:
        section = scaling_section(rope_sections(fields))
        short, long = (section.get(key, positive, None) for key in self.KEYS)
        super().read(fields, draft)
        if (rope := draft["attention.rope"]).scaling is None:
            return
        if short is None or short != long:
            raise UnsupportedError(f"{fields.origin}: short_mscale and long_mscale must be given, and be the same.")
        draft["attention.rope"] = replace(rope, scaling=replace(rope.scaling, magnitude=short))
        if rope.scaling.short != rope.scaling.long:
            draft.warn_of_transformers(
                f"Past {rope.scaling.original_context:,} tokens the long rope factors of {fields.origin} are used, as "
                "in Microsoft's own code. transformers 5 keeps to the short ones in this family."
            )

    def write(self, config: Config) -> Mapping[str, Any]:
        values = super().write(config)
        if scaling := config.find(LongRopeScaling):
            more = dict.fromkeys(self.KEYS, scaling.magnitude) | {
                "type": "longrope",
                ORIGINAL: scaling.original_context,
            }
            return with_scaling_keys(values, more)
        return values


PHIMOE = Family(
    "phimoe",
    "PhimoeForCausalLM",
    {**mistral.MIXTRAL.defaults, "vocab_size": 32064, "intermediate_size": 6400}
    | {"num_local_experts": 16, "router_jitter_noise": 0.01},
    (
        *llama.ALL_BUT_ROPE,
        StatedMagnitude(kinds={"default": "default", "longrope": "longrope"}),
        Window(),
        *llama.ATTENTION_BIAS,
        *flag("lm_head_bias", "head.bias"),
        ExpertLayers(("num_local_experts",)),
        Requires("num_experts_per_tok", 2),  # transformers picks two, whatever it says.
        Key("router_jitter_noise", "experts.router.mixer_epsilon", number),
    ),
    [mistral.EXPERT_NAMES, llama.STACKED_EXPERTS.having({"mlp.router": "mlp.router"})],
    {"norm.kind": "layer", "experts.router.score": "sparse-mixer", "experts.router.renormalize": False},
    ships_code=True,
    harmless=["input_jitter_noise"],  # in training only
)
