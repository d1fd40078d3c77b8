"""The forward pass over many sequences, a layer at a time. Memory follows one layer and the text, never the model."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ...canonical.model import DecoderModel
from ...canonical.parts.attention import Attention
from ...canonical.parts.latent_attention import LatentAttention
from ...quantization.statistics import HEAD
from ...storage.stopping import check_stop, worker_pool
from ...tensors.arrays import to_device, to_numpy
from ...tensors.dtypes import F32, Array
from .embedding import check_tokens, head_input, run_embedding, run_head
from .layer import run_layer
from .state import State
from .threads import blas_threads, side_by_side
from .weights import EXACT, Arithmetic, Hooks, Weights

_HIDDEN, _LAYER_INPUTS, _PICKS = "hidden", "layer_inputs", "picks"


class Layerwise:
    def __init__(
        self,
        model: DecoderModel,
        sequences: Sequence[Sequence[int]],
        threads: int,
        hooks: Hooks,
        arithmetic: Arithmetic = EXACT,
    ) -> None:
        self._model, self._sequences, self._threads, self._arithmetic = model, sequences, threads, arithmetic
        self._hooks = hooks
        self.spans = list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(map(len, sequences))])))
        """The rows of each sequence."""
        self.arrays: dict[str, Array] = {}
        """All that the next layer needs, for the sequences end to end: also the keys and values that layers share."""

    @property
    def hidden(self) -> Array:
        return self.arrays[_HIDDEN]

    def embed(self) -> None:
        def run(rows: slice, ids: list[int], weights: Weights) -> None:
            check_tokens(self._model.config, ids, np.arange(len(ids)))
            hidden, layer_inputs = run_embedding(self._model.config, ids, np.arange(len(ids)), weights)
            self._store(_HIDDEN, rows, hidden)
            if layer_inputs is not None:
                self._store(_LAYER_INPUTS, rows, layer_inputs)

        self._for_each_sequence(run)

    def run_layer(self, index: int, keeps: bool = False) -> None:
        """With `keeps`, the layer's weights are read once and held. Otherwise each sequence streams them."""
        config = self._model.config
        is_shared = any(attention.kv_layer == index for attention in config.find_all(Attention))
        keeps_picks = any(latent.reuses_picks for latent in config.find_all(LatentAttention))

        def run(rows: slice, ids: list[int], weights: Weights) -> None:
            state = State(self._hooks)
            state.ids, state.length = ids, len(ids)
            state.positions = np.arange(state.length)
            state.cache = {name: self._load(name, rows) for name in list(self.arrays) if name.startswith("layers.")}
            if _LAYER_INPUTS in self.arrays:
                state.layer_input = self._load(_LAYER_INPUTS, (rows, index))
            if _PICKS in self.arrays:
                state.picks = self.arrays[_PICKS][rows].astype(np.int64)
            hidden = run_layer(config.layers[index], f"layers.{index}", self._load(_HIDDEN, rows), weights, state)
            self._store(_HIDDEN, rows, hidden)
            if keeps_picks and state.picks.size:
                self._store(_PICKS, rows, state.picks)
            for name, values in state.cache.items():
                if is_shared and name.startswith(f"layers.{index}."):
                    self._store(name, rows, values)

        self._for_each_sequence(run, keeps)

    def run(self) -> Layerwise:
        """Everything before the lm_head."""
        self.embed()
        for index in range(len(self._model.config.layers)):
            check_stop()
            self.run_layer(index)
        return self

    def reach_head(self) -> None:
        """After the last layer: show the hook what the lm_head would multiply, without the cost of any logits."""

        def run(rows: slice, ids: list[int], weights: Weights) -> None:
            self._hooks.on_input(HEAD, head_input(self._model.config, self._load(_HIDDEN, rows), weights))

        self._for_each_sequence(run)

    def logits(self, rows: slice) -> Array:
        """After the last layer: those of some tokens."""
        with self._weights() as weights, np.errstate(all="ignore"):
            return run_head(self._model.config, self._load(_HIDDEN, rows), weights)

    def _for_each_sequence(self, run: Callable[[slice, list[int], Weights], None], keeps: bool = False) -> None:
        """They run side by side, and hand their products to one pool in blocks, so that even one uses all cores."""
        with self._weights(keeps) as weights:
            sequences = zip(self.spans, map(list, self._sequences), strict=True)
            side_by_side(lambda sequence: run(*sequence, weights), sequences, self._threads)

    @contextmanager
    def _weights(self, keeps: bool = False) -> Iterator[Weights]:
        with blas_threads(1), worker_pool(self._threads) as pool:
            yield Weights(self._model, self._hooks, keeps, pool, self._arithmetic)

    def _load(self, name: str, index: slice | tuple[slice, int]) -> Array:
        return to_device(self.arrays[name][index], self._arithmetic.device)

    def _store(self, name: str, rows: slice, values: Array) -> None:
        shape = (self.spans[-1].stop, *values.shape[1:])
        self.arrays.setdefault(name, np.empty(shape, F32))[rows] = to_numpy(values)
