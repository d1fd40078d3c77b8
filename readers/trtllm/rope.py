"""Rotary positions, as TensorRT-LLM reads them from a config."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from ...canonical.parts.attention import Attention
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
from ...common.errors import InputError, UnsupportedError, suggestion
from ...common.fields import Fields, count, list_of, number, text

_ORIGINAL = "original_max_position_embeddings"


def position_type(fields: Fields, *kinds: str) -> str:
    kind = fields.get("position_embedding_type", text, "learned_absolute")
    if kind not in kinds:
        raise UnsupportedError(
            f"{fields.origin}: position_embedding_type is {kind}, but only {' or '.join(kinds)} is read for this "
            "architecture. Correct it."
        )
    return kind


def rotates_neighbours(fields: Fields) -> bool:
    return bool(fields.raw("position_embedding_type") == "rope_gptj")


def with_rope(
    fields: Fields,
    attention: Attention,
    share: float = 1.0,
    scalings: Literal["usual", "longrope", "none"] = "usual",
    kinds: tuple[str, ...] = ("rope_gpt_neox",),
    base: float = 10000.0,
) -> Attention:
    """Every class makes its table of angles from rotary_scaling, but only some tell their layers."""
    kind = position_type(fields, *kinds, *(["long_rope"] if scalings == "longrope" else []))
    scaling = _read_long_rope(fields) if kind == "long_rope" else read_scaling(fields)
    if scaling and kind != "long_rope" and scalings != "usual":
        raise UnsupportedError(f"{fields.origin}: the layers of this architecture ignore rotary_scaling. Remove it.")
    rope = Rope(fields.get("rotary_base", number, base), int(attention.head_dim * share), scaling)
    return replace(attention, rope=rope)


def _read_long_rope(fields: Fields) -> LongRopeScaling:
    short, long = (fields.get(f"longrope_scaling_{kind}_factors", list_of(number)) for kind in ("short", "long"))
    original = max(2, fields.get(_ORIGINAL, count))
    magnitude = longrope_magnitude(fields.get("max_position_embeddings", count) / original, original)
    if fields.raw("architecture") == "PhiMoEForCausalLM":
        magnitude = fields.get("longrope_short_mscale", number)
        if fields.get("longrope_long_mscale", number) != magnitude:
            raise UnsupportedError(f"{fields.origin}: a longrope whose two mscales differ cannot be read.")
    return LongRopeScaling(short, long, original, magnitude)


def read_scaling(fields: Fields) -> RopeScaling | None:
    scaling = fields.section("rotary_scaling")
    kind = scaling.get("type", text, None) or scaling.get("rope_type", text, None if scaling.values else "none")
    match kind:
        case "none":
            return None
        case "linear":
            return LinearScaling(scaling.get("factor", number, 1.0))
        case "dynamic":
            if scaling.get("alpha", number, 1.0) != 1:
                raise UnsupportedError(f"{fields.origin}: dynamic rotary_scaling with an alpha cannot be read.")
            return DynamicScaling(scaling.get("factor", number, 1.0), fields.get("max_position_embeddings", count))
        case "llama3":
            return Llama3Scaling(
                scaling.get("factor", number, 8.0),
                scaling.get(_ORIGINAL, count, 8192),
                scaling.get("low_freq_factor", number, 1.0),
                scaling.get("high_freq_factor", number, 4.0),
            )
        case "yarn":
            factor = scaling.get("factor", number, 1.0)
            above, below = scaling.get("mscale", number, 1.0), scaling.get("mscale_all_dim", number, 0.0)
            return YarnScaling(
                factor,
                scaling.get(_ORIGINAL, count, 4096),
                yarn_magnitude(factor, above) / yarn_magnitude(factor, below),
                scaling.get("beta_fast", number, 32.0),
                scaling.get("beta_slow", number, 1.0),
            )
    known = ("linear", "dynamic", "llama3", "yarn")
    raise InputError(
        f"{fields.origin}: rotary_scaling cannot have the type {kind}; for no scaling it must be null. "
        f"{suggestion(str(kind), known)}"
    )
