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
    named_tokens: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    """The spellings of special tokens, by the names that a chat template has for them: sep_token and so on."""
    leading_space: bool | None = None
    """add_prefix_space."""
    legacy: bool | None = None
    """False puts a sentencepiece model's leading space only at the start, and not after each special token too."""
    only_in_files: Sequence[str] = ()
    """What transformers obeys and weightcast does not, so that it has its effect only where the files are copied."""
    named_templates: Mapping[str, str] = field(default_factory=dict)
    """The chat templates besides the default one, such as tool_use."""
    adds_eos: bool | None = None
    """None leaves it to the post-processor of tokenizer.json."""

    @property
    def special_spellings(self) -> list[str]:
        groups = ([each] if isinstance(each, str) else each for each in self.named_tokens.values())
        return list(dict.fromkeys(token for group in groups for token in group))
