"""The forward pass over many sequences, a layer at a time. Memory follows one layer and the text, never the model."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from ...canonical.model import DecoderModel
from ...canonical.parts.attention import Attention
from ...storage.stopping import worker_pool
from ...tensors.dtypes import F32, Array
from .embedding import check_tokens, run_embedding, run_head
from .layer import run_layer
from .state import State
from .weights import Hooks, Weights

_HIDDEN, _LAYER_INPUTS = "hidden", "layer_inputs"


class Layerwise:
    def __init__(self, model: DecoderModel, sequences: Sequence[Sequence[int]], threads: int, hooks: Hooks) -> None:
        self._model, self._sequences, self._threads, self._hooks = model, sequences, threads, hooks
        self.spans = list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(map(len, sequences))])))
        """The rows of each sequence."""
        self.arrays: dict[str, Array] = {}
        """All that the next layer needs, for the sequences end to end: also the keys and values that layers share."""

    def embed(self) -> None:
        weights = Weights(self._model, self._hooks)
        for ids, rows in zip(self._sequences, self.spans, strict=True):
            check_tokens(self._model.config, list(ids), np.arange(len(ids)))
            hidden, layer_inputs = run_embedding(self._model.config, list(ids), np.arange(len(ids)), weights)
            self._store(_HIDDEN, rows, hidden)
            if layer_inputs is not None:
                self._store(_LAYER_INPUTS, rows, layer_inputs)

    def run_layer(self, index: int, keeps: bool = False) -> None:
        """With `keeps`, the layer's weights are read once and held in fp32. Otherwise each sequence streams them."""
        config, weights = self._model.config, Weights(self._model, self._hooks, keeps)
        is_shared = any(attention.kv_layer == index for attention in config.find_all(Attention))

        def run(rows: slice) -> None:
            state = State(self._hooks)
            state.length = rows.stop - rows.start
            state.positions = np.arange(state.length)
            state.cache = {name: array[rows] for name, array in self.arrays.copy().items()}
            if _LAYER_INPUTS in self.arrays:
                state.layer_input = self.arrays[_LAYER_INPUTS][rows, index]
            with np.errstate(all="ignore"):
                hidden = run_layer(config.layers[index], f"layers.{index}", self.arrays[_HIDDEN][rows], weights, state)
            self._store(_HIDDEN, rows, hidden)
            for name, values in state.cache.items():
                if is_shared and name.startswith(f"layers.{index}."):
                    self._store(name, rows, values)

        # Sequences run side by side, since much of a layer is element-wise work that BLAS's threads would not share.
        workers = min(self._threads, len(self.spans))
        with threadpool_limits(self._threads // workers, "blas"), worker_pool(workers) as pool:
            list(pool.map(run, self.spans))

    def run(self) -> Layerwise:
        """Everything before the lm_head."""
        self.embed()
        for index in range(len(self._model.config.layers)):
            self.run_layer(index)
        return self

    def logits(self, rows: slice) -> Array:
        """Those of some tokens, once the last layer has run."""
        with threadpool_limits(1, "blas"), worker_pool(self._threads) as pool, np.errstate(all="ignore"):
            return run_head(
                self._model.config, self.arrays[_HIDDEN][rows], Weights(self._model, self._hooks, pool=pool)
            )

    def _store(self, name: str, rows: slice, values: Array) -> None:
        self.arrays.setdefault(name, np.empty((self.spans[-1].stop, *values.shape[1:]), F32))[rows] = values
