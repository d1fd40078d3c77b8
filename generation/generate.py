"""Generating and scoring text on any engine."""

from __future__ import annotations

import codecs
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ..canonical.tokenizer import Tokenizer
from ..common.errors import InputError
from ..engines.session import Floats, Session
from .sampling import Sampler

_SCORED_AT_ONCE = 256
"""Bounds the logits in memory."""
Stop = Literal["stop-token", "max-tokens", "context"]


@dataclass(frozen=True)
class Completion:
    prompt_ids: list[int]
    ids: list[int]
    """With the stop token, if one came."""
    text: str
    stop: Stop
    prompt_seconds: float
    prompt_tokens_per_second: float
    decode_seconds: float
    tokens_per_second: float | None
    """None if there is only the first token, which comes with the prompt."""


@dataclass(frozen=True)
class Score:
    perplexity: float
    tokens: int
    windows: int
    seconds: float
    tokens_per_second: float


@dataclass
class Runner:
    """An engine's session, with what turns text into its ids and back."""

    engine: str
    session: Session
    encode: Callable[[str, bool], list[int]]
    """Takes a text, and whether it is a plain prompt, which gets the BOS token if the model wants one."""
    token_bytes: Callable[[int], bytes]
    stop_ids: Sequence[int]
    tokenizer: Callable[[], Tokenizer | None]
    """Lazy, as the C++ engine needs it only for a chat."""
    warnings: Sequence[str] = ()
    _held: list[int] = field(default_factory=list)

    def complete(
        self, prompt: list[int], sampler: Sampler, max_tokens: int, write: Callable[[str], None]
    ) -> Completion:
        """Continue `prompt`, passing whole characters to `write` as they come."""
        start = time.perf_counter()
        fresh = self._unseen(prompt)
        logits = self._feed(fresh)
        first = time.perf_counter()
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        ids: list[int] = []
        pieces: list[str] = []
        while True:
            ids.append(sampler.sample(logits))
            stop = self._stop(ids, max_tokens)
            pieces.append(decoder.decode(b"" if stop == "stop-token" else self.token_bytes(ids[-1]), bool(stop)))
            write(pieces[-1])
            if stop:
                break
            logits = self._feed(ids[-1:])
        reading, decoding = first - start, time.perf_counter() - first
        rate = (len(ids) - 1) / decoding if len(ids) > 1 else None
        return Completion(prompt, ids, "".join(pieces), stop, reading, len(fresh) / reading, decoding, rate)

    def score(self, ids: list[int]) -> Score:
        """A text longer than the context is cut into windows, each of which starts afresh."""
        if len(ids) < 2:
            raise InputError("Perplexity needs a text of at least two tokens.")
        start, context, loss = time.perf_counter(), self.session.context, 0.0
        windows = range(0, len(ids) - 1, context)
        for window in windows:
            self._reset()
            end = min(window + context, len(ids) - 1)
            for at in range(window, end, _SCORED_AT_ONCE):
                part = ids[at : min(at + _SCORED_AT_ONCE, end) + 1]
                logits = self.session.feed(part[:-1], all_logits=True)
                if part[-1] >= logits.shape[1]:
                    raise InputError(f"The text holds token {part[-1]}, for which the model has no embedding.")
                loss += _loss(logits, part[1:])
        self._reset()
        seconds = time.perf_counter() - start
        perplexity = float(np.exp(min(loss / (len(ids) - 1), 700)))
        return Score(perplexity, len(ids), len(windows), seconds, len(ids) / seconds)

    def _unseen(self, prompt: list[int]) -> list[int]:
        """The part of `prompt` to feed. A conversation extends what the session holds, unless its template rewrites."""
        if not prompt:
            raise InputError("The prompt is empty, and this model has no token to begin with. Give --prompt some text.")
        if len(prompt) > self.session.context:
            raise InputError(
                f"The prompt has {len(prompt):,} tokens, but the context holds {self.session.context:,}. Shorten it."
            )
        if prompt[:-1][: len(self._held)] != self._held:
            self._reset()
        return prompt[len(self._held) :]

    def _stop(self, ids: list[int], max_tokens: int) -> Stop | None:
        if ids[-1] in self.stop_ids:
            return "stop-token"
        if len(ids) == max_tokens:
            return "max-tokens"
        return "context" if len(self._held) == self.session.context else None

    def _feed(self, ids: list[int]) -> Floats:
        logits: Floats = self.session.feed(ids)[-1]
        self._held += ids
        return logits

    def _reset(self) -> None:
        self.session.reset()
        self._held = []


def _loss(logits: Floats, targets: list[int]) -> float:
    logits = logits - logits.max(axis=1, keepdims=True)
    chosen = logits[np.arange(len(targets)), targets]
    return float((np.log(np.exp(logits, out=logits).sum(axis=1, dtype=np.float64)) - chosen).sum())
