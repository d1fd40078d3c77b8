"""The forward pass of any canonical model, in numpy and fp32: slow, plain, and the measure of everything else.

Weights are read in blocks of rows as they are multiplied, so memory follows the prompt and not the model.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Executor

import numpy as np

from ...canonical.model import DecoderModel
from ...canonical.parts.rope import LongRopeScaling
from ...common.errors import InputError
from ...tensors.dtypes import Array
from ..session import Floats
from .embedding import run_embedding
from .functions import soft_cap
from .layer import run_layer
from .state import State
from .weights import Weights

KEEP_BYTES = 768 << 20
"""A model of up to this size in fp32 stays in memory between tokens."""
_TOKENS_AT_ONCE = 512


class NumpySession:
    def __init__(self, model: DecoderModel, keep_bytes: int = KEEP_BYTES, pool: Executor | None = None) -> None:
        """With a `pool`, blocks are read and multiplied side by side. BLAS should then be held to one thread."""
        self.context = model.config.context
        self._config = model.config
        self._weights = Weights(model, keep_bytes, pool)
        self._scalings = list(model.config.find_all(LongRopeScaling))
        self.reset()

    def reset(self) -> None:
        self._ids: list[int] = []
        self._state = State()

    def feed(self, ids: Sequence[int], all_logits: bool = False, positions: Sequence[int] | None = None) -> Floats:
        """As `Session.feed`. Rising `positions` may skip ahead, to reach far ones with few tokens."""
        ids, wanted = list(ids), len(ids) if all_logits else 1
        where = (
            np.arange(self._state.length, self._state.length + len(ids)) if positions is None else np.array(positions)
        )
        self._check(ids, where)
        length = int(where[-1]) + 1
        if self._switches_rope(length):
            ids, where = self._ids + ids, np.concatenate([self._state.positions, where])
            self.reset()
        self._state.length = length
        steps = [slice(start, start + _TOKENS_AT_ONCE) for start in range(0, len(ids), _TOKENS_AT_ONCE)]
        hidden = np.concatenate([self._run(ids[step], where[step])[-wanted:] for step in steps])
        return self._logits(hidden[-wanted:])

    def _check(self, ids: list[int], positions: Array) -> None:
        if not ids:
            raise InputError("There are no tokens to run. Give a prompt.")
        if outside := [token for token in ids if not 0 <= token < self._config.vocab_size]:
            raise InputError(
                f"Token {outside[0]} lies outside the model's vocabulary of {self._config.vocab_size:,}. "
                "Use the model's own tokenizer."
            )
        if self._config.embedding.learned_positions and positions[-1] >= self.context:
            raise InputError(f"The model has positions for {self.context:,} tokens and no more. Use a shorter text.")

    def _switches_rope(self, length: int) -> bool:
        """LongRoPE changes its factors for the whole sequence at once, which makes the cache stale."""
        return any(self._state.length <= each.original_context < length for each in self._scalings)

    def _run(self, ids: list[int], positions: Array) -> Array:
        self._ids += ids
        self._state.positions = np.concatenate([self._state.positions, positions])
        x, inputs = run_embedding(self._config.embedding, ids, positions, self._weights)
        for index, layer in enumerate(self._config.layers):
            if inputs is not None:
                self._state.layer_input = inputs[:, index]
            x = run_layer(layer, f"layers.{index}", x, self._weights, self._state)
        return x

    def _logits(self, x: Array) -> Array:
        config, weights = self._config, self._weights
        if config.final_norm:
            x = weights.norm("final_norm", config.final_norm, x)
        if config.embedding.projected_from:
            x = weights.linear("project_out", x)
        logits = weights.product("embed.weight" if config.head.tied else "head.weight", x, by_tokens=True)
        if config.head.bias:
            logits += weights.whole("head.bias")
        logits *= config.head.scale
        for row in logits if config.head.soft_cap else ():  # In place, as a large vocabulary's logits take 64 MB.
            row[...] = soft_cap(row, config.head.soft_cap)
        return logits
