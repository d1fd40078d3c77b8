"""Rope in config.json: transformers 4 spreads it over several keys, and 5 gathers it in `rope_parameters`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...canonical.config import Config
from ...canonical.parts.attention import Attention
from ...canonical.parts.rope import LongRopeScaling, Rope, rotary_share
from ...common.errors import InputError, UnsupportedError, listing
from ...common.fields import Fields, number, text
from .draft import Draft
from .rope_scaling import ORIGINAL, SHARE, read_scaling, rope_parameters, short_context, write_scaling
from .stated import changed, is_stated

KINDS = {kind: kind for kind in ("default", "linear", "dynamic", "llama3", "yarn", "longrope")}
NEOX_KEYS = {"rotary_emb_base": "rope_theta", "rotary_pct": SHARE}


@dataclass(frozen=True)
class Rotary:
    partial: bool = False
    """Whether the family can rotate a part of each head."""
    kinds: Mapping[str, str] | None = None
    """The names of the scalings that the family takes, with their meanings, if not `KINDS`."""
    harmless: Sequence[str] = ()
    """Further keys beside the scaling's that do nothing to text."""

    def read(self, fields: Fields, draft: Draft) -> None:
        draft["attention.rope"] = self.rope(fields, rope_sections(fields), "rope_theta", draft)

    def rope(self, fields: Fields, sections: list[Fields], theta_key: str, draft: Draft, head_dim: int = 0) -> Rope:
        theta = _setting(fields, sections, "rope_theta", theta_key)
        share = _setting(fields, sections, SHARE, SHARE, 1.0)
        if not 0 < share <= 1 or (share != 1 and not self.partial):
            raise UnsupportedError(
                f"{fields.origin}: this family cannot have a {SHARE} of {share:g}, so the model needs code of its own. "
                f"If the key is a leftover, add --set {SHARE}=1."
            )
        section = scaling_section(sections)
        for key in self.harmless:
            section.raw(key)
        scaling = read_scaling(self._kind(section), section, fields, draft["context"])
        draft.warnings += short_context(fields, scaling, draft["context"])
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
        return self.keys(config.find(Rope) or Rope(1e4, attention.head_dim), attention.head_dim, config.context)

    def keys(self, rope: Rope, head_dim: int, context: int) -> dict[str, Any]:
        plain: dict[str, Any] = {"rope_theta": rope.theta}
        if self.partial:
            plain[SHARE] = rotary_share(rope.dims, head_dim)
        values = plain | {"rope_scaling": write_scaling(rope.scaling, context)}
        values["rope_parameters"] = rope_parameters(rope, context) | plain
        if isinstance(rope.scaling, LongRopeScaling):
            values[ORIGINAL] = rope.scaling.original_context  # where transformers 4 looks for it
        return values


def rope_sections(fields: Fields) -> list[Fields]:
    return [fields.section("rope_scaling"), fields.section("rope_parameters")]


def scaling_section(sections: list[Fields]) -> Fields:
    """The first that is not empty, as in transformers 5."""
    return next((section for section in sections if section.values), sections[0])


def with_scaling_keys(values: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """What `Rotary` writes, with more keys in both spellings of the scaling."""
    scaling = values["rope_scaling"] or {"rope_type": "default"}
    return {**values, "rope_scaling": {**scaling, **more}, "rope_parameters": {**values["rope_parameters"], **more}}


def scaled_by_default(parameters: Mapping[str, Any]) -> Callable[[Fields], Fields]:
    """The upgrade for a family that has these `rope_parameters` unless its config gives others."""

    def upgrade(fields: Fields) -> Fields:
        is_given = fields.raw("rope_scaling") or fields.raw("rope_parameters") is not None
        return fields if is_given else changed(fields, {"rope_parameters": parameters})

    return upgrade


def _setting(fields: Fields, sections: list[Fields], inner: str, outer: str, *default: float) -> float:
    """A number from a section, else from the top level. If a file gives both, transformers 4 and 5 must agree."""
    _check_one_reading(fields, sections, inner, outer, *default)
    found = next((section for section in sections if section.raw(inner) is not None), None)
    if found is None:
        return fields.get(outer, number, *default)
    value = found.get(inner, number)
    if is_stated(fields, outer) and fields.get(outer, number) != value:
        raise InputError(
            f"{fields.origin} gives {outer} as {fields.raw(outer)} and {found.prefix}{inner} as {value}: "
            f"transformers 4 would take the one and 5 the other. Give both the same value with --set."
        )
    return value


def _check_one_reading(fields: Fields, sections: list[Fields], inner: str, outer: str, *default: float) -> None:
    """transformers 5 lets a `rope_scaling` take the place of all of `rope_parameters`, with what else that holds."""
    scaling, gathered = sections[0], sections[-1]
    replaces = scaling.values and gathered.prefix == f"{fields.prefix}rope_parameters."
    if not replaces or scaling.raw(inner) is not None or gathered.raw(inner) is None or is_stated(fields, outer):
        return
    meant, taken, key = gathered.get(inner, number), fields.get(outer, number, *default), fields.prefix + outer
    if meant != taken:
        raise InputError(
            f"{fields.origin} has a rope_scaling beside rope_parameters, whose {inner} is {meant}. transformers then "
            f"ignores rope_parameters, and takes {taken}. Say which is meant: --set {key}={meant} is what the model "
            f"had before rope_scaling was added, and --set {key}={taken} is what transformers computes."
        )
