"""`--set` for the layouts that are our own targets, whose files have no Hugging Face config to lay it over."""

from __future__ import annotations

from dataclasses import replace

from ...canonical.model import DecoderModel
from ...canonical.parts.attention import Attention
from ...common.coded import Coded
from ...common.fields import Fields
from ...families import family_expressing, family_for
from ...runtime_formats.checks import Same
from ..base import KEEP_BOTH, Overrides, overridden
from .generation import read_generation

LOST = {
    "sliding_window": "The checkpoint stores no sliding window. If the model has one, add --set sliding_window=N.",
    "max_position_embeddings": "The checkpoint stores no context length, so {:,} is assumed. "
    "Give the true one with --set max_position_embeddings=N.",
}
"""By the key that restores it, a warning about what a format cannot hold."""
_TOKEN_IDS = {"bos_token_id": "bos_id", "eos_token_id": "stop_ids", "pad_token_id": "pad_id"}


def apply_overrides(model: DecoderModel, overrides: Overrides, lost: str | None = None) -> DecoderModel:
    """Apply `overrides` to the config that the model's family would write. `lost` is a key of `LOST`."""
    if lost and lost not in overrides:
        warning = Coded("value-assumed", LOST[lost].format(model.config.context))
        model = replace(model, warnings=(*model.warnings, warning))
    ids = Fields({key: value for key, value in overrides.items() if key in _TOKEN_IDS}, "--set")
    stated = read_generation([ids], None)
    changes = {_TOKEN_IDS[key]: getattr(stated, _TOKEN_IDS[key]) for key in ids.values}
    model = replace(model, generation=replace(model.generation, **changes))
    overrides = {key: value for key, value in overrides.items() if key not in _TOKEN_IDS}
    if not overrides:
        return model
    adds_window = "sliding_window" in overrides and not any(each.window for each in model.config.find_all(Attention))
    hint = "mistral" if adds_window and model.family in (None, "llama") else model.family
    family, values = family_expressing(model.config, hint)
    if adds_window:
        values.pop("layer_types", None)
    with overridden(
        Fields({**values, "model_type": family.model_type}, "The checkpoint's config"), overrides
    ) as fields:
        family = family_for(fields)
        config = family.read_config(fields)
    tensors, checks = {**model.tensors, "head.weight": model.head}, model.checks
    if config.head.tied:
        checks = (*checks, Same(model["embed.weight"], tensors.pop("head.weight"), KEEP_BOTH))
    return replace(model, config=config, tensors=tensors, family=family.model_type, checks=checks)
