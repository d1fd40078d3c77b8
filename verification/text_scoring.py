"""Two models on a text of any length, in bounded memory, for `--verify-text` and `compare`."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

import numpy as np

from ..canonical.model import DecoderModel
from ..canonical.tokenizer import Tokenizer
from ..common.errors import InputError
from ..engines.forward.embedding import check_tokens
from ..engines.forward.layerwise import Layerwise
from ..engines.forward.threads import side_by_side
from ..engines.forward.weights import Hooks
from ..engines.user_text import UserText
from ..tensors.dtypes import Array
from .distance import Distance, divergence, log_softmax

LOGITS_AT_ONCE = 8 << 20


class Run(NamedTuple):
    model: DecoderModel
    hooks: Hooks


@dataclass(frozen=True)
class TextScore:
    """Sums over the tokens scored so far."""

    tokens: int = 0
    source_loss: float = 0.0
    export_loss: float = 0.0
    divergence: float = 0.0
    agreements: int = 0
    max_error: float = 0.0

    @classmethod
    def of(cls, logits: Array, truth: Array, next_id: int) -> TextScore:
        """One token's logits. Where one vocabulary is longer, as padding makes it, the rest has no counterpart."""
        logits = np.nan_to_num(logits, nan=-1e30)
        ours, theirs = log_softmax(logits), log_softmax(truth)
        shared = slice(min(len(ours), len(theirs)))
        return cls(
            tokens=1,
            source_loss=-float(theirs[next_id]),
            export_loss=-float(ours[next_id]),
            divergence=divergence(ours[shared], theirs[shared]),
            agreements=int(ours.argmax() == theirs.argmax()),
            max_error=float(np.abs(logits[shared] - truth[shared]).max()),
        )

    def __add__(self, other: TextScore) -> TextScore:
        sums = TextScore(*map(operator.add, astuple(self), astuple(other)))
        return replace(sums, max_error=max(self.max_error, other.max_error))

    @property
    def distance(self) -> Distance:
        return Distance(self.max_error, self.divergence / self.tokens, self.agreements / self.tokens)

    @property
    def perplexities(self) -> tuple[float, float]:
        """The source's, and the export's."""
        return _perplexity(self.source_loss / self.tokens), _perplexity(self.export_loss / self.tokens)


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def sequences_to_score(text: UserText, tokenizer: Tokenizer, context: int) -> Iterator[list[int]]:
    """It reads the first at once, and so refuses a text that has none."""
    sequences = (ids for ids in text.sequences(tokenizer, context) if len(ids) > 1)
    if (first := next(sequences, None)) is None:
        raise InputError(f"{text} holds too little text to score. Give it a few sentences or more.")
    return itertools.chain([first], sequences)


def score_text(sequences: Iterator[list[int]], source: Run, export: Run, threads: int) -> TextScore:
    """Each model is run with its hooks, which may round as its quantised kernels would. Each has half the threads."""
    score, share = TextScore(), max(1, threads // 2)
    step = max(1, LOGITS_AT_ONCE // source.model.config.vocab_size)
    while batch := list(itertools.islice(sequences, share)):
        next_ids = [token for ids in batch for token in ids[1:]]
        for model, _ in (source, export):
            check_tokens(model.config, next_ids, np.zeros(1))
        fed = [ids[:-1] for ids in batch]
        passes = [Layerwise(model, fed, share, hooks) for model, hooks in (export, source)]
        side_by_side(Layerwise.run, passes, threads)
        for start in range(0, len(next_ids), step):
            rows = slice(start, start + step)
            score = sum(_token_scores(passes, rows, next_ids[rows], threads), score)
    return score


def _token_scores(passes: Sequence[Layerwise], rows: slice, next_ids: Sequence[int], threads: int) -> list[TextScore]:
    logits, truth = side_by_side(lambda each: each.logits(rows), passes, threads)
    return side_by_side(lambda token: TextScore.of(*token), zip(logits, truth, next_ids, strict=True), threads)
