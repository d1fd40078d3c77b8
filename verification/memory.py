"""How much memory it takes to verify or compare models, and so how many threads may work."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..canonical.config import Config
from ..canonical.model import DecoderModel, Model
from ..canonical.parts.delta_net import DeltaNet
from ..canonical.parts.mamba2 import Mamba2
from ..common.errors import InputError
from ..engines.forward.memory import LIBRARY_BYTES, THREAD_BYTES, activations, widest
from ..engines.user_text import SEQUENCE_TOKENS
from ..jobs.threads import MOST_THREADS
from ..tensors.dtypes import F32
from .sample import TOKENS
from .tensor_values import values_in_a_block
from .text_scoring import LOGITS_AT_ONCE

_BYTES_PER_VALUE = 40
"""Of a block that is being compared."""
_BYTES_PER_TENSOR = 3000
_BYTES_PER_TOKEN = 900
"""Both tokenizers, with their merges, while they are compared."""
_STATE_COLUMNS = 128
"""A recurrent layer's state is at most so many times as large as its widest matrix is wide."""
_TRANSFORMERS_BYTES, _TRANSFORMERS_BYTES_PER_WEIGHT = 900 << 20, 7


class Needs(NamedTuple):
    """In bytes, beyond what the process holds once the source is open."""

    fixed: int
    per_thread: int

    @property
    def least(self) -> int:
        return self.fixed + self.per_thread

    def threads_within(self, spare: int | None, cores: int) -> int:
        """At least one."""
        threads = min(cores, MOST_THREADS)
        return threads if spare is None else max(1, min(threads, (spare - self.fixed) // self.per_thread))


def needs_to_verify(source: Model | None, scores_text: bool = False, runs_transformers: bool = False) -> Needs:
    """The export is taken to be as large as its source."""
    if source is None:
        return Needs(LIBRARY_BYTES, THREAD_BYTES)
    fixed = LIBRARY_BYTES + len(source.tensors) * _BYTES_PER_TENSOR + _tokens_of(source) * _BYTES_PER_TOKEN
    if runs_transformers:
        fixed += _TRANSFORMERS_BYTES + source.parameters * _TRANSFORMERS_BYTES_PER_WEIGHT
    block = max(map(values_in_a_block, source.tensors.values()), default=0)
    per_thread = THREAD_BYTES + block * _BYTES_PER_VALUE
    if not isinstance(source, DecoderModel):
        return Needs(fixed, per_thread)
    if scores_text:
        text = needs_to_score(source.config)
        return Needs(fixed + max(text.fixed, _prompt_bytes(source.config)), max(per_thread, text.per_thread))
    return Needs(fixed + _prompt_bytes(source.config), per_thread)


def needs_to_score(config: Config) -> Needs:
    """Each thread runs a sequence."""
    logits = 2 * max(LOGITS_AT_ONCE, config.vocab_size)
    running = SEQUENCE_TOKENS * activations(config)
    return Needs(LIBRARY_BYTES + logits * F32.itemsize, THREAD_BYTES + running * F32.itemsize)


def _prompt_bytes(config: Config) -> int:
    """For each of two models: its logits, one op's activations, and every layer's kv cache or state."""
    recurrent = sum(1 for layer in config.layers if layer.find(Mamba2) or layer.find(DeltaNet))
    by_token = config.vocab_size + activations(config) + 2 * len(config.layers) * config.hidden_size
    return 2 * (TOKENS * by_token + recurrent * widest(config) * _STATE_COLUMNS) * F32.itemsize


def _tokens_of(source: Model) -> int:
    if isinstance(source, DecoderModel):
        return source.config.vocab_size if source.tokenizer else 0
    try:
        return source.tokenizer.size if source.tokenizer else 0
    except InputError:  # Its files are then compared as they are.
        return 0


class Room(NamedTuple):
    """What a verification may use."""

    threads: int
    spare: Callable[[], int | None]
    """The bytes that are left at the moment, if there is a bound."""
