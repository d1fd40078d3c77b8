"""The forward pass of any canonical model, in numpy and fp32: plain, and the measure of everything else.

Weights are read in blocks of rows as they are multiplied, so memory follows the prompt and not the model.
An op gets torch's tensors when calibration runs on a GPU, so it makes and joins arrays through `tensors/arrays.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Executor

import numpy as np

from ...canonical.model import DecoderModel
from ...canonical.parts.rope import LongRopeScaling
from ...tensors.dtypes import F32, Array
from ..session import Floats
from .embedding import check_tokens, run_embedding, run_head
from .layer import run_layer
from .state import State
from .weights import Hooks, Weights

KEEP_BYTES = 768 << 20
"""A model of up to this size in fp32 stays in memory between tokens."""
_TOKENS_AT_ONCE = 512


class NumpySession:
    def __init__(
        self,
        model: DecoderModel,
        keep_bytes: int = KEEP_BYTES,
        pool: Executor | None = None,
        hooks: Hooks | None = None,
    ) -> None:
        """With a `pool`, blocks are read and multiplied side by side. BLAS should then be held to one thread."""
        self.context = model.config.context
        self._config = model.config
        self._hooks = hooks or Hooks()
        self._weights = Weights(model, self._hooks, model.parameters * F32.itemsize <= keep_bytes, pool)
        self._scalings = list(model.config.find_all(LongRopeScaling))
        self.reset()

    def reset(self) -> None:
        self._ids: list[int] = []
        self._state = State(self._hooks)

    def feed(self, ids: Sequence[int], all_logits: bool = False, positions: Sequence[int] | None = None) -> Floats:
        """As `Session.feed`. Rising `positions` may skip ahead, to reach far ones with few tokens."""
        ids, wanted = list(ids), len(ids) if all_logits else 1
        where = (
            np.arange(self._state.length, self._state.length + len(ids)) if positions is None else np.array(positions)
        )
        check_tokens(self._config, ids, where)
        length = int(where[-1]) + 1
        if self._switches_rope(length):
            ids, where = self._ids + ids, np.concatenate([self._state.positions, where])
            self.reset()
        self._state.length = length
        steps = [slice(start, start + _TOKENS_AT_ONCE) for start in range(0, len(ids), _TOKENS_AT_ONCE)]
        hidden = np.concatenate([self._run(ids[step], where[step])[-wanted:] for step in steps])
        return run_head(self._config, hidden[-wanted:], self._weights)

    def _switches_rope(self, length: int) -> bool:
        """LongRoPE changes its factors for the whole sequence at once, which makes the cache stale."""
        return any(self._state.length <= each.original_context < length for each in self._scalings)

    def _run(self, ids: list[int], positions: Array) -> Array:
        self._ids += ids
        self._state.ids = ids
        self._state.positions = np.concatenate([self._state.positions, positions])
        x, inputs = run_embedding(self._config, ids, positions, self._weights)
        for index, layer in enumerate(self._config.layers):
            if inputs is not None:
                self._state.layer_input = inputs[:, index]
            x = run_layer(layer, f"layers.{index}", x, self._weights, self._state)
        return x
