"""The calibration data: the first tokens of the user's text."""

from __future__ import annotations

from dataclasses import dataclass

from ..canonical.model import DecoderModel
from ..common.errors import InputError
from ..engines.user_text import UserText


@dataclass(frozen=True)
class Sample:
    sequences: list[list[int]]
    sha256: str
    """Of the whole text."""

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))


def read_sample(text: UserText, model: DecoderModel, most_tokens: int) -> Sample:
    sequences, room = [], most_tokens
    for ids in text.sequences(model.require_tokenizer(text.flag), model.config.context):
        sequences.append(ids[:room])
        if (room := room - len(ids)) <= 0:
            break
    if not sequences:
        raise InputError(f"{text} holds no text. Give it some of what the model will see in use.")
    if (largest := max(map(max, sequences))) >= model.config.vocab_size:
        raise InputError(f"{text} has the token {largest}, which has no embedding. Remove it from the text.")
    return Sample(sequences, text.sha256())
