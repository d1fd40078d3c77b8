"""Rotary positions as TensorRT-LLM's config spells them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from ...canonical.config import Config
from ...canonical.parts.positions import Alibi
from ...canonical.parts.rope import (
    DynamicScaling,
    Llama3Scaling,
    LongRopeScaling,
    Rope,
    RopeScaling,
    YarnScaling,
    yarn_magnitude,
)


def position_keys(config: Config, rotates_neighbours: bool) -> dict[str, Any]:
    """Where layers differ, as in Gemma 3, these describe the rope that is scaled."""
    rope = max(config.find_all(Rope), key=lambda rope: rope.scaling is not None, default=None)
    if rope is None:
        alibi = config.find(Alibi)
        kind = "learned_absolute" if alibi is None else "alibi_with_scale" if alibi.scaled else "alibi"
        return {"position_embedding_type": kind, "max_position_embeddings": config.context}
    scaling = rope.scaling
    keys = {
        "position_embedding_type": "rope_gptj" if rotates_neighbours else "rope_gpt_neox",
        # Dynamic scaling sets in where the rotary table ends.
        "max_position_embeddings": scaling.original_context if isinstance(scaling, DynamicScaling) else config.context,
        "rotary_base": rope.theta,
    }
    if isinstance(scaling, LongRopeScaling):
        return keys | {
            "position_embedding_type": "long_rope",
            "original_max_position_embeddings": scaling.original_context,
            "longrope_scaling_short_factors": scaling.short,
            "longrope_scaling_long_factors": scaling.long,
        }
    return keys | ({"rotary_scaling": _scaling_keys(scaling)} if scaling else {})


def _scaling_keys(scaling: RopeScaling) -> dict[str, Any]:
    assert not isinstance(scaling, LongRopeScaling)
    keys: dict[str, Any] = {"type": scaling.kind, "factor": scaling.factor}
    if isinstance(scaling, DynamicScaling):
        keys["alpha"] = 1.0  # The builder demands this factor on the base.
    if isinstance(scaling, Llama3Scaling | YarnScaling):
        keys["original_max_position_embeddings"] = scaling.original_context
    if isinstance(scaling, Llama3Scaling):
        keys |= {"low_freq_factor": scaling.low_freq_factor, "high_freq_factor": scaling.high_freq_factor}
    if isinstance(scaling, YarnScaling):
        keys |= {"beta_fast": scaling.beta_fast, "beta_slow": scaling.beta_slow}
        if not math.isclose(scaling.magnitude, yarn_magnitude(scaling.factor)):
            # There is no key for the magnitude itself, only for its weight in the default formula.
            keys["mscale"] = (scaling.magnitude - 1) / (yarn_magnitude(scaling.factor) - 1)
    return keys


def scaling_objections(config: Config, kinds: frozenset[str]) -> Iterator[str]:
    """What a class that takes these kinds of scaling cannot express of the model's."""
    for scaling in {rope.scaling for rope in config.find_all(Rope) if rope.scaling}:
        if scaling.kind not in kinds:
            yield f"{scaling.kind} rope scaling"
        elif isinstance(scaling, YarnScaling):
            if not scaling.truncate:
                yield "yarn rope scaling with truncate=false"
            if scaling.factor <= 1 and scaling.magnitude != 1:
                yield "a yarn attention factor with no scaling factor above 1"
