"""`--verify-text`: a source and its export on the user's own text, of any length, in bounded memory."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from ..canonical.model import DecoderModel
from ..common.errors import InputError
from ..engines.forward.layerwise import Layerwise
from ..engines.forward.rounded import rounding_hooks
from ..engines.forward.weights import Hooks
from ..engines.user_text import UserText
from ..jobs.container import usable_cores
from ..jobs.threads import MOST_THREADS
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


def score_text(text: UserText, source: DecoderModel, export: DecoderModel) -> TextScore:
    """The export is run as its quantised kernels would run it."""
    score, threads = TextScore(), min(usable_cores(), MOST_THREADS)
    step, hooks = max(1, _LOGITS_AT_ONCE // source.config.vocab_size), rounding_hooks(export)
    context = min(source.config.context, export.config.context)
    sequences = (ids for ids in text.sequences(source.require_tokenizer(text.flag), context) if len(ids) > 1)
    while batch := list(itertools.islice(sequences, threads)):
        fed, next_ids = [ids[:-1] for ids in batch], [token for ids in batch for token in ids[1:]]
        truth, ours = Layerwise(source, fed, threads, Hooks()).run(), Layerwise(export, fed, threads, hooks).run()
        for start in range(0, len(next_ids), step):
            rows = slice(start, start + step)
            score.add(np.nan_to_num(ours.logits(rows), nan=-1e30), truth.logits(rows), next_ids[rows])
    if not score.tokens:
        raise too_little_text(text)
    return score


def too_little_text(text: UserText) -> InputError:
    return InputError(f"{text} holds too little text to score. Give it a few sentences or more.")
