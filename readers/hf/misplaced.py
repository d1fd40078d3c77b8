"""Tensors under other prefixes than their config calls for. transformers fills such modules at random."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from ...canonical.checkpoint import Checkpoint
from ...common.fields import Fields, text
from ...families import family_named
from ...families.base.wrapper import BESIDE, WITHIN, Place
from ...runtime_formats.quantized.module_names import HOLDER, without_holder
from ...runtime_formats.wrapped_names import renamed
from ...tensors.tensor import Tensor
from ..common.assemble import text_only_warnings
from .modelled import has_own_code

_TOWERS = (
    "visual|vision_tower|vision_model|audio_tower|multi_modal_projector|embed_vision|embed_audio|connector"
    "|image_newline"
)
TOWER = re.compile(rf"(model\.)?({_TOWERS})\b")
"""The start of the name of a tensor that is for vision or audio."""
_ALONE = Place("model.", "lm_head")
_SLIPS = (
    (re.compile(rf"^model\.({HOLDER}\.){{2,}}"), WITHIN.base),
    (re.compile(rf"^model\.{HOLDER}\.(?=({_TOWERS})\b)"), "model."),
    (re.compile(rf"^{HOLDER}\.(model\.)?(?=({_TOWERS})\b)"), ""),
    (re.compile(rf"^model\.{HOLDER}\.(?=(mtp|lm_head)\.)"), ""),
)
"""What a saver leaves that puts the language model's prefix before names that have it, or that lie outside it."""


class Placed(NamedTuple):
    tensors: dict[str, Tensor]
    fields: Fields
    warnings: list[str]


def in_their_places(tensors: dict[str, Tensor], fields: Fields, where: str) -> Placed:
    """The tensors under the names that the config's class has. A model with its own code may mean any name."""
    if has_own_code(fields):
        return Placed(tensors, fields, [])
    if any(HOLDER in name for name in tensors):
        tensors = renamed(tensors, _without_slips, where)
    if Checkpoint(fields.values, tensors, where).is_wrapper:
        return Placed(_in_wrapper(tensors, fields, where), fields, [])
    return _out_of_wrapper(tensors, fields, where)


def _without_slips(name: str) -> str:
    for pattern, right in _SLIPS:
        name = pattern.sub(right, name)
    return name


def _in_wrapper(tensors: dict[str, Tensor], fields: Fields, where: str) -> dict[str, Tensor]:
    """The language model lies where another wrapper has it, or under its own names beside the other parts."""
    family = family_named(fields.get("model_type", text, None))
    wrapper, found = family.wrapper if family else None, _place_of(tensors)
    if wrapper is None or found is None or found in wrapper.places or fields.values.get("quantization_config"):
        return tensors
    if found == _ALONE and not any(map(TOWER.match, tensors)):
        return tensors
    return renamed(tensors, lambda name: name if TOWER.match(name) else moved(name, found, wrapper.places[0]), where)


def _out_of_wrapper(tensors: dict[str, Tensor], fields: Fields, where: str) -> Placed:
    """The config is a language model's alone, but the tensors are still named as in the wrapper that it came from."""
    place, model_type = _place_of(tensors), fields.get("model_type", text, "")
    is_language_model = model_type.endswith("_text") or family_named(model_type) is not None
    if place is None or place == _ALONE or not is_language_model:
        return Placed(tensors, fields, [])
    towers = list(filter(TOWER.match, tensors))
    own = {name: tensor for name, tensor in tensors.items() if not TOWER.match(name)}
    own = renamed(own, lambda name: moved(name, place), where)
    if declared := fields.values.get("quantization_config"):
        values = {**fields.values, "quantization_config": without_holder(declared, HOLDER, own)}
        fields = Fields(values, fields.origin, asked=fields.asked)
    return Placed(own, fields, list(text_only_warnings(towers, "Its config describes no other part.")))


def moved(name: str, old: Place, new: Place = _ALONE) -> str:
    if name.startswith(old.base):
        return new.base + name.removeprefix(old.base)
    if name.startswith(f"{old.head}."):
        return new.head + name.removeprefix(old.head)
    return name


def _place_of(tensors: Mapping[str, Tensor]) -> Place | None:
    places = [place for place in (_ALONE, WITHIN, BESIDE) if f"{place.base}embed_tokens.weight" in tensors]
    return places[0] if len(places) == 1 else None
