"""`--lora`: an adapter's weights, tokenizer and stop ids, laid over a model of any layout."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial

from ...canonical.model import Check, DecoderModel, Model
from ...common.errors import InputError, listing
from ...families import family_named
from ...storage.location import Location
from ..common.saved_over_base import laid_over
from ..gguf import READER as GGUF
from ..gguf import model_file
from ..trainers.config import NAME, differences, held_config
from .adapter import Adapter, read_adapter
from .checkpoint import merge_checkpoint
from .completeness import check_trained
from .embedding_modules import with_embedding_modules
from .gguf import read_gguf_adapter
from .tensors import merge_canonical


def merge_lora(model: Model, adapter: Location) -> Model:
    """The model with the adapter merged. What was saved beside the adapter beats the base's."""
    if GGUF.detect(adapter):
        return merge_adapter(model, read_gguf_adapter(model_file(adapter), model))
    weights, folder = read_adapter(adapter), adapter.folder
    _refuse_other_config(model, folder)
    return laid_over(merge_adapter(with_embedding_modules(model, folder), weights), folder)


def merge_adapter(model: Model, adapter: Adapter) -> Model:
    """Into the checkpoint, if `export hf` may write that, so that what the canonical model leaves out is merged too."""
    checkpoint = model.as_stored
    reading = checkpoint.reading if checkpoint else None
    # Only a family can say in its config that a module has gained a bias, and tell which modules are a tower's.
    gains_biases = any("b_bias" in change.tensors for change in adapter.changes.values())
    needs_family = gains_biases or _has_other_modalities(model, adapter)
    is_canonical = reading and not reading.left_out and (reading.is_respelled or needs_family)
    merged = merge_checkpoint(model, checkpoint, adapter) if checkpoint and not is_canonical else None
    merged = merged or merge_canonical(model.as_decoder(), adapter)
    checks: tuple[Check, ...] = (*merged.checks, partial(check_trained, adapter))
    return replace(merged, warnings=(*merged.warnings, *adapter.settings.warnings()), checks=checks)


def _has_other_modalities(base: Model, adapter: Adapter) -> bool:
    family = family_named(base.family) if isinstance(base, DecoderModel) else None
    wrapper = family.wrapper if family else None
    return wrapper is not None and any(re.match(wrapper.others, module) for module in adapter.changes)


def _refuse_other_config(base: Model, folder: Location) -> None:
    """Some trainers save the config that they trained with, whose rope may not be the base's."""
    if not isinstance(base, DecoderModel) or base.checkpoint is None:
        return
    trained = held_config([folder])
    stored = held_config([base.folder]) if trained and base.folder else None
    if not (trained and stored and differences(trained.fields, stored.fields)):
        return
    if found := differences(trained.fields, base.checkpoint.fields):
        raise InputError(
            f"The adapter was trained with another config than the source's: in {folder / NAME}, {listing(found)}. "
            "Give the source those values with --set KEY=VALUE. If that file is not the adapter's, remove it."
        )
