"""The stored tensors of a model that are no part of its decoder: towers, and layers that draft tokens."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ..canonical.checkpoint import Checkpoint
from ..canonical.model import DecoderModel
from ..families.drafts import is_draft
from ..runtime_formats.quantized import decode, is_quantized
from ..tensors.tensor import Tensor


def whole_checkpoint(model: DecoderModel) -> Checkpoint | None:
    return model.wrapper or model.checkpoint


def names_beside(model: DecoderModel) -> list[str]:
    """All of them, as `whole_checkpoint` has them."""
    if model.checkpoint is None or model.checkpoint.reading is None:
        return []
    if model.wrapper is None:
        return list(model.checkpoint.reading.left_out)
    own = set(model.checkpoint.tensors.values())
    return [name for name, tensor in model.wrapper.tensors.items() if tensor not in own]


def tower_names(model: DecoderModel) -> list[str]:
    whole = whole_checkpoint(model)
    return [name for name in names_beside(model) if not is_draft(name, whole.config)] if whole else []


def draft_names(model: DecoderModel) -> list[str]:
    whole = whole_checkpoint(model)
    return [name for name in names_beside(model) if is_draft(name, whole.config)] if whole else []


def floats_of(model: DecoderModel, names: Collection[str]) -> Mapping[str, Tensor]:
    """Those tensors, dequantised if the source holds them as codes."""
    whole = whole_checkpoint(model)
    assert whole
    tensors = {name: whole.tensors[name] for name in names}
    if not is_quantized(tensors):
        return tensors
    return decode(tensors, whole.fields, model.folder, whole.where).floats
