"""Ministral 3: a Mistral whose queries grow past the context that it was first trained on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.positions import QueryTemperature
from ..common.fields import Fields, count, number
from . import llama, mistral
from .base.family import Family
from .rules import Draft, Rotary, Window
from .rules.rope import rope_sections, scaled_by_default, scaling_section, with_scaling_keys
from .rules.rope_scaling import ORIGINAL

STRENGTH = "llama_4_scaling_beta"


class RopeAndTemperature(Rotary):
    """The keys of the query temperature stand among those of the rope scaling."""

    def read(self, fields: Fields, draft: Draft) -> None:
        section = scaling_section(rope_sections(fields))
        if strength := section.get(STRENGTH, number):
            draft["attention.temperature"] = QueryTemperature(strength, section.get(ORIGINAL, count))
        super().read(fields, draft)

    def write(self, config: Config) -> Mapping[str, Any]:
        values = super().write(config)
        original = values["rope_parameters"].get(ORIGINAL, config.context)
        temperature = config.find(QueryTemperature) or QueryTemperature(0.0, original)
        return with_scaling_keys(values, {STRENGTH: temperature.strength, ORIGINAL: temperature.period})


YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, ORIGINAL: 16384, "attention_factor": 1.0, STRENGTH: 0.1}

MINISTRAL3 = Family(
    "ministral3",
    "Ministral3ForCausalLM",
    mistral.DEFAULTS
    | {"vocab_size": 131072, "num_hidden_layers": 34, "head_dim": 128}
    | {"max_position_embeddings": 262144, "rms_norm_eps": 1e-5},
    (
        *llama.ALL_BUT_ROPE,
        RopeAndTemperature(harmless=["max_position_embeddings"]),
        Window(),
    ),
    mistral.MISTRAL.namings,
    upgrade=scaled_by_default(YARN),
    wrapper=mistral.WITH_VISION,
)
