"""A folder that is written anew from the canonical model, by the family that expresses it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ...canonical import rewrite
from ...canonical.model import DecoderModel
from ...canonical.parts.norm import Norm
from ...common.errors import InputError, UnsupportedError
from ...common.fields import Fields
from ...families import Family, family_expressing, is_widely_served, portable_config
from ...families.base.family import UNMODELLED
from ...runtime_formats.text import json_bytes
from ...tensors.dtypes import DType
from ..travel.kinds import declares_quantization
from .casting import dtype_of, dtype_of_slot
from .contents import Contents
from .other_parts import add_drafts, add_pooling, correct_draft_count
from .repairs import KINDS
from .side_files import side_files, token_ids_for_config

_OF_THE_SOURCE = ("_name_or_path", "auto_map", "quantization_config", "compression_config", "transformers_weights")
"""Keys that describe the source's files, and would mislead about the export's."""


def respelled(model: DecoderModel, asked: DType | None, usual: DType) -> Contents:
    """`asked` is --dtype, and `usual` the dtype of most of the folder."""
    model, family, keys = fit(model)
    slots = family.namings[0].slots(model.config)
    notes = []
    if family.model_type != model.family:
        notes.append(f"It is written as {family.architecture}, which computes the same.")
    tensors, dtypes = {}, {}
    for name, slot, tensor in slots.write(model.tensors):
        if slot.is_plain:
            dtype = dtype_of(tensor, slot.specs[0], asked, usual)
        else:
            dtype = dtype_of_slot(model, slots[name], asked, usual)
        tensors[name] = tensor
        if dtype != tensor.dtype and tensor.dtype.kind != "i":
            dtypes[name] = dtype
    config = _config(model, _with_unread_keys(keys, model, family), usual)
    files = {name: file for name, file in side_files(model, config).items() if not declares_quantization(name)}
    contents = Contents(config, tensors, dtypes, files, slots, notes)
    add_drafts(contents, model, family, usual)
    if model.pooling:
        add_pooling(contents, model.pooling, model.config.hidden_size, usual)
    correct_draft_count(contents, model)
    return contents


def fit(model: DecoderModel) -> tuple[DecoderModel, Family, dict[str, Any]]:
    """A form of the model that a family expresses, that family, and its config keys.

    Its own family, or a widely served one, is worth a rewrite. Biases of zero are added only if nothing else fits.
    """
    fits, refusals = [], []
    for forms in (_forms, _forms_with_more_biases):
        for form in forms(model):
            try:
                family, keys = family_expressing(form.config, model.family)
            except UnsupportedError as refusal:
                refusals.append(refusal)
                continue
            if family.model_type == model.family or is_widely_served(family):
                return form, family, keys
            fits.append((form, family, keys))
        if fits:
            return fits[0]
    raise refusals[0]


def config_file(model: DecoderModel, keys: Mapping[str, Any], dtype: DType) -> bytes:
    """config.json, given a family's keys."""
    return json_bytes(portable_config(_config(model, keys, dtype)))


def _forms(model: DecoderModel) -> Iterator[DecoderModel]:
    """The model, then others that compute the same: another format may have left it between two families."""
    yield model
    if all(norm.kind == "rms" and not norm.offset for norm in model.config.find_all(Norm)):
        yield rewrite.with_norm_offset(model, True)
    yield _folded(model)


def _folded(model: DecoderModel) -> DecoderModel:
    return rewrite.fold_embedding_scale(rewrite.fold_norm_offset(model))


def _forms_with_more_biases(model: DecoderModel) -> Iterator[DecoderModel]:
    for more in ({}, {"mlp": True}, {"mlp": True, "head": True}):
        yield rewrite.with_zero_biases(_folded(model), qkv=True, out=True, **more)
    all_biases = rewrite.with_zero_biases(_folded(model), qkv=True, out=True, mlp=True)
    yield rewrite.with_whole_norms(all_biases, bias=True)


def _config(model: DecoderModel, keys: Mapping[str, Any], dtype: DType) -> dict[str, Any]:
    """A missing id is null, or transformers would take its class's default."""
    ids = token_ids_for_config(model)
    if (model.generation.pad_id or 0) >= model.config.vocab_size:
        ids["pad_token_id"] = None  # transformers cannot build an embedding that lacks its padding row.
    return {**keys, **ids, "torch_dtype": dtype.name, "dtype": dtype.name}


def _with_unread_keys(keys: dict[str, Any], model: DecoderModel, family: Family) -> dict[str, Any]:
    """The source's other keys travel, provided that the folder then still reads as the same model."""
    checkpoint = model.checkpoint
    if not checkpoint or not checkpoint.reading or checkpoint.is_wrapper:
        return keys
    source, unread = Fields(checkpoint.config, "The config"), {}
    is_same_model = model.as_stored is not None and checkpoint.config.get("model_type") == family.model_type
    for key in checkpoint.config if is_same_model else checkpoint.reading.unread_keys:
        says_nothing = key in (*UNMODELLED, "rope_scaling") and (checkpoint.config[key] is None or not is_same_model)
        if key not in (*keys, *_OF_THE_SOURCE) and not says_nothing:
            with suppress(InputError):
                unread[key] = source.get(key, KINDS.get(key, lambda value: value), None)
    whole = {**keys, **unread}
    with suppress(InputError):
        if family.read_config(Fields(whole, "")) == family.read_config(Fields(keys, "")):
            return whole
    return keys
