"""A model's draft layers, from the tensors of a Hugging Face folder and back to them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..canonical import rewrite
from ..canonical.checkpoint import text_section
from ..canonical.config import Config
from ..canonical.draft import draft_config, has_window
from ..canonical.model import DecoderModel, DraftLayer
from ..canonical.parts.compressed_attention import CompressedAttention
from ..common.fields import Fields, list_of, number, text
from ..families import Family, family_named
from ..families.draft_forms import DRAFTS, Drafts
from ..families.rules import FULL, SLIDING
from ..tensors.tensor import Tensor
from .other_parts import draft_names, floats_of

_LAYER_TYPES = "mtp_layer_types"


def drafts_of(model: DecoderModel) -> Sequence[DraftLayer]:
    """Empty if the model has none, or if their tensors are not exactly those of layers in a known form."""
    family, names = family_named(model.family), draft_names(model)
    if model.drafts or not names or family is None or family.model_type not in DRAFTS:
        return model.drafts
    form, stored = DRAFTS[family.model_type], floats_of(model, names)
    for naming in family.namings:  # Their experts may be apart where the model's are stacked.
        drafts, known = [], set()
        for index, config in enumerate(_configs(model, form)):
            own = form.numbered(index, model)
            slots = own.slots(naming, config)
            if not (draft := own.read(stored, slots, config, model)):
                break
            drafts.append(draft)
            known |= {*slots, *own.joint_names, *(own.stem + name for name in form.copies.values())}
        if known >= stored.keys():
            return drafts
    return ()


def _configs(model: DecoderModel, form: Drafts) -> Iterator[Config]:
    """That of each draft layer that the model may have. A config may say which of them have the window."""
    assert model.checkpoint and model.checkpoint.reading
    config = model.checkpoint.reading.config
    fields = Fields(text_section(model.checkpoint.config), model.checkpoint.where)
    kinds = fields.get("layer_types", list_of(text), ())[len(config.layers) :]
    kinds = kinds or fields.get(_LAYER_TYPES, list_of(text), ())
    theta = None
    if config.find(CompressedAttention):
        theta = fields.get("rope_theta", number, 1e4)
    for index in range(form.most):
        is_local = kinds[index] == SLIDING if index < len(kinds) else form.is_local
        if found := draft_config(config, is_local=is_local, is_dense=form.is_dense, theta=theta):
            yield found


def stored_drafts(drafts: Sequence[DraftLayer], model: DecoderModel, family: Family) -> dict[str, Tensor]:
    """As `family` stores them beside `model`."""
    tensors: dict[str, Tensor] = {}
    ends = rewrite.untie(model)
    for index, draft in enumerate(drafts):
        own = DRAFTS[family.model_type].numbered(index, model)
        tensors |= own.write(draft, family.namings[0], model)
        tensors |= {own.stem + name: ends[canonical] for canonical, name in own.copies.items()}
    return tensors


def draft_keys(drafts: Sequence[DraftLayer], model: DecoderModel, family: Family) -> dict[str, Any]:
    """What the model's config.json says of them."""
    form, layers = DRAFTS[family.model_type], tuple(draft.layer for draft in drafts)
    keys: dict[str, Any] = {form.count_key: len(drafts)}
    is_local = [has_window(layer.ops[0]) for layer in layers]
    if form.shared_keys:
        longer = replace(model.config, layers=model.config.layers + layers)
        written = {key: value for rule in family.rules for key, value in rule.write(longer).items()}
        keys |= {key: written[key] for key in form.shared_keys}
    elif set(is_local) != {form.is_local}:
        keys[_LAYER_TYPES] = [SLIDING if each else FULL for each in is_local]
    return keys
