"""The keys that say which model a file holds, as the manifest beside it gets lost."""

from __future__ import annotations

import re

from ...canonical.card import Card
from ...runtime_formats.gguf.writer import Value

_LABELS_WITH_KEYS = {
    *("name", "author", "version", "organization", "description", "url", "basename", "finetune", "quantized_by"),
    *("license", "license.name", "license.link"),
}
_CHANGES_THE_TOKENIZER = re.compile(r"(phi)-?(3)|(modern)-(bert)", re.IGNORECASE)
"""llama.cpp drops the whitespace beside special tokens for a model that has this in its name."""


def about_keys(card: Card, stem: str, tokenizer_name: Value | None) -> dict[str, Value]:
    """`stem` is the file's name without .gguf. `tokenizer_name` is what the tokenizer needs in the model's name."""
    facts = {
        "name": card.name or stem,
        "license": card.licence,
        "license.name": card.licence_name,
        "license.link": card.licence_link,
    }
    facts |= {key: value for key, value in card.labels.items() if key in _LABELS_WITH_KEYS}
    facts["name"] = _name(facts["name"], tokenizer_name)
    for index, base in enumerate(card.base_models):
        organization, _, name = base.rpartition("/")
        facts |= {f"base_model.{index}.name": name, f"base_model.{index}.organization": organization}
    keys: dict[str, Value] = {f"general.{key}": _encodable(value) for key, value in facts.items() if value}
    if card.base_models:
        keys["general.base_model.count"] = len(card.base_models)
    if tags := [f"{key}={value}" for key, value in card.labels.items() if key not in _LABELS_WITH_KEYS]:
        keys["general.tags"] = list(map(_encodable, tags))
    return keys


def _name(wanted: str, tokenizer_name: Value | None) -> str:
    if tokenizer_name is None:
        return _CHANGES_THE_TOKENIZER.sub(lambda found: " ".join(filter(None, found.groups())), wanted)
    return wanted if str(tokenizer_name).lower() in wanted.lower() else f"{wanted} ({tokenizer_name})"


def _encodable(text: str) -> str:
    """A file's name or an argument may hold bytes that are not UTF-8."""
    return text.encode(errors="replace").decode()
