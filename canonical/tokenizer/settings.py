"""What Hugging Face keeps beside tokenizer.json: the roles of special tokens, further tokens, the chat template."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

ROLES = {
    "bos": ("<s>", "<|begin_of_text|>", "<bos>", "<|endoftext|>"),
    "eos": ("</s>", "<|end_of_text|>", "<eos>", "<|endoftext|>"),
    "unk": ("<unk>",),
    "pad": ("<pad>",),
}
"""Each role, with the special tokens that hold it by custom where no file says."""


@dataclass(frozen=True)
class Settings:
    roles: Mapping[str, str | int | None] = field(default_factory=dict)
    """For keys of `ROLES`: a spelling, an id, or None if no token has that role."""
    adds_bos: bool | None = None
    """None leaves it to the post-processor of tokenizer.json."""
    chat_template: str | None = None
    added: Sequence[Mapping[str, Any]] = ()
    """Entries for `added_tokens`. Those that tokenizer.json has already are passed over."""
