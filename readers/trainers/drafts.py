"""The layers that draft tokens. transformers neither loads nor saves them, so a run has only their count."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ...canonical.model import Model
from ...common.coded import Coded
from .config import layer_count, text_section

_COUNTS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")
_APART = re.compile(r"(^|\.)mtp\w*\.|nextn")
_LAYER = re.compile(r"(model\.)?(language_model\.)?layers\.(?P<index>\d{1,9})\.")


def is_draft(name: str, config: Mapping[str, Any]) -> bool:
    """They are a module of their own, or follow the model's last layer."""
    if _APART.search(name):
        return True
    layer, layers = _LAYER.match(name), layer_count(config)
    return bool(layer and layers and int(layer["index"]) >= layers and _stated(text_section(config)))


def with_true_count(model: Model, overrides: Collection[str], advice: str = "") -> Model:
    """A server that is told of draft layers without weights fails, or drafts with random ones."""
    checkpoint = model.checkpoint
    assert checkpoint
    stated = [*_stated(checkpoint.config), *_stated(text_section(checkpoint.config))]
    if not stated or any(key.endswith(_COUNTS) for key in overrides):
        return model
    if any(is_draft(name, checkpoint.config) for name in checkpoint.tensors):
        return model
    message = f"The model has no layers that draft tokens, so {stated[0]} is set to 0. Its text is the same. {advice}"
    warning = Coded("draft-layers-absent", message.strip())
    checkpoint = replace(checkpoint, config=_without_drafts(checkpoint.config))
    return replace(model, checkpoint=checkpoint, warnings=(*model.warnings, warning))


def _stated(section: Mapping[str, Any]) -> list[str]:
    return [key for key in _COUNTS if section.get(key)]


def _without_drafts(section: Mapping[str, Any]) -> dict[str, Any]:
    parts = {key: _without_drafts(value) for key, value in section.items() if isinstance(value, Mapping)}
    return {**section, **parts, **dict.fromkeys(_stated(section), 0)}
