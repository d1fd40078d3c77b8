"""The calibration data: the first tokens of the user's text, or of the one that weightcast ships."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..canonical.model import DecoderModel
from ..canonical.tokenizer import Tokenizer
from ..canonical.tokenizer.chat import render_chats
from ..common.errors import InputError
from ..engines.user_text import UserText

_TEXTS = Path(__file__).with_name("texts")
HELD_OUT = _TEXTS / "held_out.txt"
"""Prose and code to score a model on. It shares no sentence with the built-in text. Both are model-written."""


@dataclass(frozen=True)
class Sample:
    sequences: list[list[int]]
    sha256: str
    """Of the whole text."""

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))


def builtin_text(tokenizer: Tokenizer) -> UserText:
    """Its chats go through the model's template. Where there is none, or it refuses tools, they are plain text."""
    records = [json.loads(line) for line in (_TEXTS / "builtin.jsonl").read_text("utf-8").splitlines()]
    for has_tools in (False, True):
        chats = [each for each in records if "messages" in each and ("tools" in each) == has_tools]
        if not _can_render(tokenizer, chats):
            for chat in chats:
                chat["text"] = _as_plain_text(chat.pop("messages"), chat.pop("tools", []))
    return UserText(tuple(records), "--calibrate")


def _can_render(tokenizer: Tokenizer, chats: list[dict[str, Any]]) -> bool:
    try:
        return bool(tokenizer.chat_template and render_chats(tokenizer, chats, ""))
    except InputError:
        return False


def _as_plain_text(messages: list[dict[str, Any]], tools: list[Any]) -> str:
    turns = (f"{each['role'].title()}: {each['content'] or json.dumps(each['tool_calls'])}" for each in messages)
    return "\n\n".join([*map(json.dumps, tools), *turns])


def read_sample(text: UserText, model: DecoderModel, most_tokens: int) -> Sample:
    return sample_of(
        text, model.require_tokenizer(text.flag), model.config.context, model.config.vocab_size, most_tokens
    )


def sample_of(text: UserText, tokenizer: Tokenizer, context: int, vocab_size: int, most_tokens: int) -> Sample:
    sequences, room = [], most_tokens
    for ids in text.sequences(tokenizer, context):
        sequences.append(ids[:room])
        if (room := room - len(ids)) <= 0:
            break
    if not sequences:
        raise InputError(f"{text} holds no text. Give it some of what the model will see in use.")
    if (largest := max(map(max, sequences))) >= vocab_size:
        raise InputError(f"{text} has the token {largest}, which has no embedding. Remove it from the text.")
    return Sample(sequences, text.sha256())
