"""Rope in config.json: transformers 4 spreads it over several keys, and 5 gathers it in `rope_parameters`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...canonical.config import Config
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
    rotary_share,
    yarn_magnitude,
)
from ...common.errors import InputError, UnsupportedError, listing
from ...common.fields import Fields, boolean, count, list_of, number, text
from .draft import Draft
from .window import FULL, SLIDING

ORIGINAL, SHARE = "original_max_position_embeddings", "partial_rotary_factor"
KINDS = {kind: kind for kind in ("default", "linear", "dynamic", "llama3", "yarn", "longrope")}
PLAIN = ("rope_theta", SHARE)
"""What `rope_parameters` holds besides the scaling."""
_HARMLESS = {"rope_type", "type", "factor", "finetuned", ORIGINAL, *PLAIN}


@dataclass(frozen=True)
class Rotary:
    partial: bool = False
    """Whether the family can rotate a part of each head."""
    kinds: Mapping[str, str] | None = None
    """The names of the scalings that the family takes, with their meanings, if not `KINDS`."""

    def read(self, fields: Fields, draft: Draft) -> None:
        sections = [fields.section("rope_scaling"), fields.section("rope_parameters")]
        draft["attention.rope"] = self.rope(fields, sections, "rope_theta", draft)

    def rope(self, fields: Fields, sections: list[Fields], theta_key: str, draft: Draft, head_dim: int = 0) -> Rope:
        """The scaling is that of the first section that is not empty, as in transformers 5."""
        theta = _setting(fields, sections, "rope_theta", theta_key)
        share = _setting(fields, sections, SHARE, SHARE, 1.0)
        if not 0 < share <= 1 or (share != 1 and not self.partial):
            raise UnsupportedError(
                f"{fields.origin}: this family cannot have a {SHARE} of {share:g}, so the model needs code of its own. "
                f"If the key is a leftover, add --set {SHARE}=1."
            )
        section = next((section for section in sections if section.values), sections[0])
        scaling = _read_scaling(self._kind(section), section, fields, draft["context"])
        return Rope(theta, int((head_dim or draft.head_dim) * share), scaling)

    def _kind(self, section: Fields) -> str:
        kinds = self.kinds or KINDS
        name = section.get("rope_type", text, None) or section.get("type", text, None)
        if name is None and section.raw("factor") is not None:
            raise InputError(f"{section.origin} gives a {section.prefix}factor, but no {section.prefix}rope_type.")
        if name is not None and name not in kinds:
            raise UnsupportedError(
                f"{section.origin}: this family has no rope scaling {name!r}. Known: {listing(kinds)}."
            )
        return kinds[name or "default"]

    def write(self, config: Config) -> Mapping[str, Any]:
        attention = config.first(Attention)
        return self.keys(attention.rope or Rope(1e4, attention.head_dim), attention.head_dim, config.context)

    def keys(self, rope: Rope, head_dim: int, context: int) -> dict[str, Any]:
        plain: dict[str, Any] = {"rope_theta": rope.theta}
        if self.partial:
            plain[SHARE] = rotary_share(rope.dims, head_dim)
        scaling = write_scaling(rope.scaling, context)
        values = plain | {"rope_scaling": scaling, "rope_parameters": (scaling or {"rope_type": "default"}) | plain}
        if isinstance(rope.scaling, LongRopeScaling):
            values[ORIGINAL] = rope.scaling.original_context  # where transformers 4 looks for it
        return values


def make_way(values: dict[str, Any], key: str) -> None:
    """Before `--set` sets a key of a config, take out the other spelling of it, which would contradict it."""
    head, _, rest = key.partition(".")
    if head == "text_config" and isinstance(values.get(head), dict):
        return make_way(values[head], rest)
    gathered = _object(values.get("rope_parameters"))
    main = _object(gathered.get(FULL, gathered))
    if key in PLAIN:
        main.pop(key, None)
        _object(values.get("rope_scaling")).pop(key, None)
    elif key == "rope_local_base_freq":
        _object(gathered.get(SLIDING)).pop("rope_theta", None)
    elif head == "rope_parameters" and rest in PLAIN:
        values.pop(rest, None)
    elif head == "rope_scaling":
        scaling = {name: main.pop(name) for name in list(main) if name not in (*PLAIN, SLIDING)}
        values[head] = values.get(head) or (scaling if set(scaling) - {"rope_type"} else None)


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _setting(fields: Fields, sections: list[Fields], inner: str, outer: str, *default: float) -> float:
    """A number from a section, else from the top level. If a file gives both, transformers 4 and 5 must agree."""
    found = next((section for section in sections if section.raw(inner) is not None), None)
    if found is None:
        return fields.get(outer, number, *default)
    value = found.get(inner, number)
    if _is_stated(fields, outer) and fields.get(outer, number) != value:
        raise InputError(
            f"{fields.origin} gives {outer} as {fields.raw(outer)} and {found.prefix}{inner} as {value}: "
            f"transformers 4 would take the one and 5 the other. Give both the same value with --set."
        )
    return value


def _is_stated(fields: Fields, key: str) -> bool:
    """Whether the file itself gives a value, rather than the family's defaults, which lie behind it."""
    return fields.raw(key) is not None and key in getattr(fields.values, "maps", [fields.values])[0]


def _read_scaling(kind: str, section: Fields, fields: Fields, context: int) -> RopeScaling | None:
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
                "If the model's code ignores it, remove it from that file."
            )
    return scaling


def _positive(value: Any) -> float:
    if (parsed := number(value)) <= 0:
        raise ValueError("above 0")
    return parsed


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
        section.get("attention_factor", _positive, magnitude),
        section.get("beta_fast", _positive, 32.0),
        section.get("beta_slow", _positive, 1.0),
        section.get("truncate", boolean, True),
    )


def _longrope(section: Fields, original: int, context: int) -> RopeScaling:
    magnitude = longrope_magnitude(section.get("factor", number, context / original), max(original, 2))
    short, long = (section.get(key, list_of(_positive)) for key in ("short_factor", "long_factor"))
    return LongRopeScaling(short, long, original, section.get("attention_factor", _positive, magnitude))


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


def _magnitude(magnitude: float, default: float) -> dict[str, float]:
    return {} if math.isclose(magnitude, default) else {"attention_factor": magnitude}
