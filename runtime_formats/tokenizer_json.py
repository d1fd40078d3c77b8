"""Parsing a tokenizer.json in little memory. With `json`, Gemma's 33 MB become 300."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from ..common.errors import InputError
from .text import parse_member, parse_members


def parse_tokenizer(data: bytes, name: str) -> dict[str, Any]:
    """`data` is UTF-8. The merges, which most exports never look at, are parsed one by one as they are asked for."""
    members = parse_members(data, name)
    parts = parse_members(members["model"], name) if "model" in members else {}
    if not parts:
        raise InputError(f"{name} is not a tokenizer.json: it has no model. Give --tokenizer the right file.")
    model = {key: _Merges(part) if key == "merges" else parse_member(part, name) for key, part in parts.items()}
    return {key: model if key == "model" else parse_member(member, name) for key, member in members.items()}


@dataclass(frozen=True)
class _Merges:
    text: msgspec.Raw

    def __iter__(self) -> Iterator[Any]:
        return map(msgspec.json.Decoder().decode, msgspec.json.decode(self.text, type=list[msgspec.Raw]))
