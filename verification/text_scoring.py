"""`--verify-text`: a source and its export on the user's own text, of any length, in bounded memory."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..canonical.tokenizer import Tokenizer
from ..common.errors import InputError
from ..engines.session import Session
from ..engines.user_text import UserText
from ..tensors.dtypes import Array
from .distance import Distance, distance, log_softmax

_LOGITS_AT_ONCE = 8 << 20


@dataclass
class TextScore:
    """Sums over the tokens scored so far."""

    tokens: int = 0
    source_loss: float = 0.0
    export_loss: float = 0.0
    divergence: float = 0.0
    agreements: float = 0.0
    max_error: float = 0.0

    def add(self, logits: Array, truth: Array, next_ids: list[int]) -> None:
        found = distance(logits, truth)
        self.tokens += len(next_ids)
        self.divergence += found.kl_divergence * len(next_ids)
        self.agreements += found.top1_agreement * len(next_ids)
        self.max_error = max(self.max_error, found.max_error)
        self.source_loss += _loss(truth, next_ids)
        self.export_loss += _loss(logits, next_ids)

    @property
    def distance(self) -> Distance:
        return Distance(self.max_error, self.divergence / self.tokens, self.agreements / self.tokens)

    @property
    def perplexities(self) -> tuple[float, float]:
        """The source's, and the export's."""
        return math.exp(self.source_loss / self.tokens), math.exp(min(self.export_loss / self.tokens, 700))


def _loss(logits: Array, next_ids: list[int]) -> float:
    return -sum(float(log_softmax(row)[id]) for row, id in zip(logits, next_ids, strict=True))


def score_text(text: UserText, tokenizer: Tokenizer, vocab_size: int, source: Session, export: Session) -> TextScore:
    score, step = TextScore(), max(1, _LOGITS_AT_ONCE // vocab_size)
    for ids in text.sequences(tokenizer, min(source.context, export.context)):
        source.reset()
        export.reset()
        for start in range(0, len(ids) - 1, step):
            next_ids = ids[start + 1 : start + 1 + step]
            fed = ids[start : start + len(next_ids)]
            logits = export.feed(fed, all_logits=True)
            score.add(np.nan_to_num(logits, nan=-1e30), source.feed(fed, all_logits=True), next_ids)
    if not score.tokens:
        raise too_little_text(text)
    return score


def too_little_text(text: UserText) -> InputError:
    return InputError(f"{text} holds too little text to score. Give it a few sentences or more.")
