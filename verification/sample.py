"""The text and the tokens on which an export is tried."""

from __future__ import annotations

import itertools
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ..canonical.model import DecoderModel, Model
from ..canonical.tokenizer import Tokenizer
from ..common.errors import InputError

PROSE = (
    "The harbour was quiet when the ferry came in, and only a few lamps still burned along the quay. The captain, who "
    "had made the crossing every night for thirty years, knew each of them by its colour. He tied up the boat, wrote "
    "the time in his book, and walked up the hill to the house where his daughter was waiting with the news."
)
TEXTS = (
    PROSE,
    "3333+777=4110, or 1,234,567.89 in 2024; don't say I'LL",
    "def f(x):\n    if x:\n\t\treturn {'a': [x ** 2]}  # two  spaces\r\n\n\n",
    "  Größe, naïve café; Привет, мир; 東京の天気; مرحبا; 🙂👍🏽 ",
)
"""Prose, digits, code, runs of white space and other scripts: where tokenizers part ways."""
TOKENS, FAR_TOKENS = 64, 16


class Prompt(NamedTuple):
    ids: list[int]
    positions: list[int]


def prompt_for(model: DecoderModel, context: int) -> Prompt:
    """Prose if the model has a tokenizer. The last tokens stand at the end of the context, where rope faults show."""
    rows, length = model.config.vocab_size, min(TOKENS, context)
    ids: list[int] = []
    with suppress(InputError):  # Step 5 reports a tokenizer that does not work.
        ids = [id for id in _prose(model, model.tokenizer) if id < rows] if model.tokenizer else []
    ids = ids or np.random.default_rng(0).integers(rows, size=length).tolist()
    far = min(FAR_TOKENS, length)
    positions = [*range(length - far), *range(context - far, context)]
    return Prompt(list(itertools.islice(itertools.cycle(ids), length)), positions)


def texts_for(tokenizer: Tokenizer, rows: int | None = None) -> list[str]:
    special = [id for id in tokenizer.special_ids[:32] if rows is None or id < rows]
    return [*TEXTS, "a".join(tokenizer.spellings[id] or "" for id in special)]


def lean_tokenizer(source: Model, tokenizer: Tokenizer) -> Tokenizer:
    """The source's, cut down to the texts of every step, so that it is cut down only once."""
    rows = source.config.vocab_size if isinstance(source, DecoderModel) else None
    return tokenizer.for_texts([*texts_for(tokenizer), *texts_for(tokenizer, rows)])


def _prose(model: Model, tokenizer: Tokenizer) -> list[int]:
    return lean_tokenizer(model, tokenizer).encode(PROSE)


def plain_prompt(model: Model) -> Prompt:
    """For a model whose vocabulary and context are not known: a few low ids, from the first position on."""
    ids: list[int] = []
    with suppress(InputError):
        ids = _prose(model, model.tokenizer)[:FAR_TOKENS] if model.tokenizer else []
    ids = ids or list(range(4, 4 + FAR_TOKENS))
    return Prompt(ids, list(range(len(ids))))
