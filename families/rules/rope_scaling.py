"""The keys of each kind of rope scaling, in both directions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from ...canonical.parts.rope import (
    DynamicScaling,
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    Rope,
    RopeScaling,
    YarnScaling,
    longrope_magnitude,
    yarn_magnitude,
)
from ...common.coded import Coded
from ...common.errors import UnsupportedError
from ...common.fields import Fields, boolean, count, list_of, number
from .keys import positive

ORIGINAL, SHARE = "original_max_position_embeddings", "partial_rotary_factor"
PLAIN = ("rope_theta", SHARE)
"""What `rope_parameters` holds besides the scaling."""
_HARMLESS = {"rope_type", "type", "factor", "finetuned", ORIGINAL, *PLAIN}


def read_scaling(kind: str, section: Fields, fields: Fields, context: int) -> RopeScaling | None:
    scaling: RopeScaling | None = None
    if kind == "linear":
        scaling = LinearScaling(section.get("factor", number))
    elif kind == "dynamic":
        scaling = DynamicScaling(section.get("factor", number), context)
    elif kind != "default":
        original = fields.get(ORIGINAL, count, None) or section.get(ORIGINAL, count, context)
        scaling = {"llama3": _llama3, "yarn": _yarn, "longrope": _longrope}[kind](section, original, context)
    for key, value in section.values.items():
        if value is not None and key not in _HARMLESS and f"{section.prefix}{key}" not in section.asked:
            raise UnsupportedError(
                f"{section.origin}: weightcast does not know what {section.prefix}{key} does to {kind} rope. "
                f"If the model's code ignores it, remove it with --set {section.prefix}{key}=null."
            )
    return scaling


def short_context(fields: Fields, scaling: RopeScaling | None, context: int) -> Iterator[Coded]:
    if isinstance(scaling, YarnScaling) and context < (reach := scaling.factor * scaling.original_context) < math.inf:
        yield Coded(
            "yarn-context",
            f"{fields.origin} scales rope to {reach:,.0f} tokens with YaRN, but gives a context of {context:,}, which "
            f"the export keeps. To use it all, add --set {fields.prefix}max_position_embeddings={reach:.0f}.",
        )


def _llama3(section: Fields, original: int, context: int) -> RopeScaling:
    factor, low, high = (section.get(key, number) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    return Llama3Scaling(factor, original, low, high)


def _yarn(section: Fields, original: int, context: int) -> RopeScaling:
    factor = section.get("factor", number, context / original)
    scale, scale_all = section.get("mscale", number, 0), section.get("mscale_all_dim", number, 0)
    magnitude = yarn_magnitude(factor)
    if scale > 0 and scale_all > 0:
        magnitude = yarn_magnitude(factor, scale) / yarn_magnitude(factor, scale_all)
    return YarnScaling(
        factor,
        original,
        section.get("attention_factor", positive, magnitude),
        section.get("beta_fast", positive, 32.0),
        section.get("beta_slow", positive, 1.0),
        section.get("truncate", boolean, True),
    )


def _longrope(section: Fields, original: int, context: int) -> RopeScaling:
    magnitude = longrope_magnitude(section.get("factor", number, context / original), max(original, 2))
    short, long = (section.get(key, list_of(positive)) for key in ("short_factor", "long_factor"))
    return LongRopeScaling(short, long, original, section.get("attention_factor", positive, magnitude))


def write_scaling(scaling: RopeScaling | None, context: int) -> dict[str, Any] | None:
    """Only what differs from the defaults, since some consumers take no more than the usual keys."""
    if scaling is None:
        return None
    values: dict[str, Any] = {"rope_type": scaling.kind}
    if isinstance(scaling, LongRopeScaling):
        factor = context / scaling.original_context
        values |= {"factor": factor, "short_factor": list(scaling.short), "long_factor": list(scaling.long)}
        return values | _magnitude(scaling.magnitude, longrope_magnitude(factor, max(scaling.original_context, 2)))
    values["factor"] = scaling.factor
    if isinstance(scaling, Llama3Scaling):
        values |= {"low_freq_factor": scaling.low_freq_factor, "high_freq_factor": scaling.high_freq_factor}
    if isinstance(scaling, YarnScaling):
        values |= {"beta_fast": scaling.beta_fast, "beta_slow": scaling.beta_slow}
        values |= _magnitude(scaling.magnitude, yarn_magnitude(scaling.factor))
        values |= {} if scaling.truncate else {"truncate": False}
    if isinstance(scaling, Llama3Scaling | YarnScaling):
        values[ORIGINAL] = scaling.original_context
    return values


def rope_parameters(rope: Rope, context: int) -> dict[str, Any]:
    """The scaling and the base in one object, as transformers 5 has them."""
    return (write_scaling(rope.scaling, context) or {"rope_type": "default"}) | {"rope_theta": rope.theta}


def _magnitude(magnitude: float, default: float) -> dict[str, float]:
    return {} if math.isclose(magnitude, default) else {"attention_factor": magnitude}
