"""Multi-token prediction layers, with which a server drafts tokens, as Hugging Face folders store and count them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..canonical.checkpoint import text_section

COUNTS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")
_APART = re.compile(r"(^|\.)mtp\w*\.|nextn|\.eh_proj\.")
_LAYER = re.compile(r"(model\.)?(language_model\.(model\.)?)?layers\.(?P<index>\d{1,9})\.")


def is_draft(name: str, config: Mapping[str, Any]) -> bool:
    """They are a module of their own, or follow the model's last layer."""
    if _APART.search(name):
        return True
    layer, layers = _LAYER.match(name), text_section(config).get("num_hidden_layers")
    return bool(layer and isinstance(layers, int) and int(layer["index"]) >= layers)


def false_counts(config: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """The keys that promise draft layers which are not among `names`. A server would fail, or draft at random."""
    stated = [*_stated(config), *_stated(text_section(config))]
    return [] if not stated or any(is_draft(name, config) for name in names) else stated


def with_true_counts(config: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return _without_drafts(config) if false_counts(config, names) else dict(config)


def _stated(section: Mapping[str, Any]) -> list[str]:
    return [key for key in COUNTS if section.get(key)]


def _without_drafts(section: Mapping[str, Any]) -> dict[str, Any]:
    from .draft_forms import DRAFTS

    changed: dict[str, Any] = dict.fromkeys(_stated(section), 0)
    changed |= {key: _without_drafts(value) for key, value in section.items() if isinstance(value, Mapping)}
    form, layers = DRAFTS.get(str(section.get("model_type"))), section.get("num_hidden_layers")
    if form and isinstance(layers, int):  # transformers refuses lists that go on through layers which are not counted.
        changed |= {key: listed[:layers] for key in form.shared_keys if isinstance(listed := section.get(key), list)}
    return {**section, **changed}
