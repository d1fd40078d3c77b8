"""Rotary positions, as TensorRT-LLM reads them from a config."""

from __future__ import annotations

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


def read_rope(fields: Fields, dims: int, scalable: bool = True) -> Rope:
    kind = fields.get("position_embedding_type", text, "learned_absolute")
    if kind != "rope_gpt_neox":
        raise UnsupportedError(
            f"{fields.origin}: position_embedding_type is {kind}, but of rotary positions only rope_gpt_neox is read "
            "for this architecture. Correct it."
        )
    return Rope(fields.get("rotary_base", number, 10000.0), dims, _read_scaling(fields) if scalable else None)


def read_long_rope(fields: Fields, dims: int) -> Rope:
    short, long = (fields.get(f"longrope_scaling_{kind}_factors", list_of(number)) for kind in ("short", "long"))
    original = max(2, fields.get(_ORIGINAL, count))
    magnitude = longrope_magnitude(fields.get("max_position_embeddings", count) / original, original)
    return Rope(fields.get("rotary_base", number, 10000.0), dims, LongRopeScaling(short, long, original, magnitude))


def _read_scaling(fields: Fields) -> RopeScaling | None:
    scaling = fields.section("rotary_scaling")
    kind = scaling.get("type", text, None) or scaling.get("rope_type", text, None if scaling.values else "none")
    match kind:
        case "none":
            return None
        case "linear":
            return LinearScaling(scaling.get("factor", number, 1.0))
        case "dynamic":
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
