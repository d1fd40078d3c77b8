"""A model's draft layer, from the tensors of a Hugging Face folder and back to them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ..canonical import rewrite
from ..canonical.draft import draft_config
from ..canonical.model import DecoderModel, DraftLayer
from ..families import Family, family_named
from ..families.drafts import DRAFT_NAMES
from ..families.naming import Naming, Slot
from ..tensors.tensor import Tensor
from .other_parts import draft_names, floats_of


def draft_of(model: DecoderModel) -> DraftLayer | None:
    """None if the model has none, or if its tensors are not exactly those of one layer in a known form."""
    family, stored_names = family_named(model.family), draft_names(model)
    if model.draft or not stored_names or family is None or family.model_type not in DRAFT_NAMES:
        return model.draft
    assert model.checkpoint and model.checkpoint.reading
    read_as = model.checkpoint.reading.config
    names, config = DRAFT_NAMES[family.model_type].numbered(len(read_as.layers)), draft_config(read_as)
    stored = {name: each for name, each in floats_of(model, stored_names).items() if name not in names.copies.values()}
    size, norms = config.hidden_size, (names.embedding_norm, names.hidden_norm, names.final_norm)
    joint = {names.projection: (size, 2 * size), **dict.fromkeys(norms, (size,))}
    for naming in family.namings:  # Its experts may be apart where the model's are stacked.
        slots = _layer_slots(naming, model, names.layer)
        if {name: each.shape for name, each in stored.items()} == joint | {n: s.shape for n, s in slots.items()}:
            break
    else:
        return None
    tensors = {name: each for name, each in model.tensors.items() if not name.startswith("layers.")}
    tensors["final_norm.weight"] = stored[names.final_norm]
    for name, slot in slots.items():
        tensors |= slot.read(stored[name])
    decoder = DecoderModel(tensors, model.layout, config=config.with_head(tied=model.config.head.tied))
    shift = _gain_shift(decoder)
    embedding_norm, hidden_norm = (_shifted(stored[name], shift) for name in norms[:2])
    return DraftLayer(rewrite.fold_norm_offset(decoder), stored[names.projection], embedding_norm, hidden_norm)


def stored_draft(draft: DraftLayer, model: DecoderModel, family: Family) -> tuple[str, dict[str, Tensor]]:
    """The config key that counts it, and its tensors as `family` stores them beside `model`."""
    names, shift = DRAFT_NAMES[family.model_type].numbered(len(model.config.layers)), -_gain_shift(model)
    decoder = rewrite.with_norm_offset(draft.decoder, bool(shift))
    slots = _layer_slots(family.namings[0], model, names.layer)
    ends = rewrite.untie(model)
    return names.count_key, {
        names.embedding_norm: _shifted(draft.embedding_norm, shift),
        names.hidden_norm: _shifted(draft.hidden_norm, shift),
        names.projection: draft.projection,
        **{name: slot.write(decoder.tensors) for name, slot in slots.items()},
        names.final_norm: decoder["final_norm.weight"],
        **{name: ends[canonical] for canonical, name in names.copies.items()},
    }


def _layer_slots(naming: Naming, model: DecoderModel, prefix: str) -> Mapping[str, Slot]:
    slots = replace(naming, base="", layer=prefix).slots(draft_config(model.config))
    return {name: slots[name] for name in slots if name.startswith(prefix)}


def _gain_shift(model: DecoderModel) -> int:
    """What is added to a stored gain to make it whole."""
    return int(bool(model.config.final_norm and model.config.final_norm.offset))


def _shifted(gain: Tensor, shift: int) -> Tensor:
    return gain.map(lambda values: values + shift) if shift else gain
