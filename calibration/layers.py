"""One layer of the forward pass over the whole sample, noting the largest input of each matrix."""

from __future__ import annotations

import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from ..canonical.model import DecoderModel
from ..canonical.parts.attention import Attention
from ..canonical.parts.tensor_spec import TensorSpec
from ..common.errors import InputError
from ..engines.forward.embedding import run_embedding
from ..engines.forward.layer import run_layer
from ..engines.forward.state import State
from ..engines.forward.weights import Weights
from ..storage.stopping import check_stop, worker_pool
from ..tensors.dtypes import F32, Array

KEEP_BYTES = 1 << 30
"""A layer of up to this size in fp32 is read once. A larger one is streamed for each sequence."""
_HIDDEN, _LAYER_INPUTS = "hidden", "layer_inputs"


def embed(model: DecoderModel, sequences: Sequence[Sequence[int]]) -> dict[str, Array]:
    """What enters the first layer, for all the sequences end to end."""
    weights, arrays = Weights(model, 0, None), dict[str, Array]()
    total = sum(map(len, sequences))
    for ids, rows in zip(sequences, _rows(sequences), strict=True):
        results = run_embedding(model.config.embedding, list(ids), np.arange(len(ids)), weights)
        for name, result in zip((_HIDDEN, _LAYER_INPUTS), results, strict=True):
            if result is not None:
                _array_for(arrays, name, result, total)[rows] = result
    return arrays


def measure_layer(
    model: DecoderModel, index: int, sequences: Sequence[Sequence[int]], arrays: dict[str, Array], threads: int
) -> dict[str, float]:
    """Advance `arrays` by one layer, and return that layer's ranges."""
    specs = [spec for spec in model.config.tensors() if spec.layer == index]
    peaks, hidden = _Peaks(), arrays[_HIDDEN]
    weights = _MeasuringWeights(model, specs, peaks)
    is_shared = any(attention.kv_layer == index for attention in model.config.find_all(Attention))

    def run(rows: slice) -> None:
        state = _MeasuringState(rows, arrays, peaks, is_shared)
        if _LAYER_INPUTS in arrays:
            state.layer_input = arrays[_LAYER_INPUTS][rows, index]
        with np.errstate(all="ignore"):
            hidden[rows] = run_layer(model.config.layers[index], f"layers.{index}", hidden[rows], weights, state)

    # Sequences run side by side, since much of a layer is element-wise work that BLAS's threads would not share.
    workers = min(threads, len(sequences))
    with threadpool_limits(max(1, threads // workers), "blas"), worker_pool(workers) as pool:
        list(pool.map(run, _rows(sequences)))
    return _with_unseen(peaks.largest, specs)


def _rows(sequences: Sequence[Sequence[int]]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(map(len, sequences))])))


def _array_for(arrays: dict[str, Array], name: str, example: Array, rows: int) -> Array:
    return arrays.setdefault(name, np.empty((rows, *example.shape[1:]), F32))


def _with_unseen(ranges: dict[str, float], specs: Sequence[TensorSpec]) -> dict[str, float]:
    """An expert that no token chose gets the widest range of its layer's others, as in ModelOpt."""
    widest: dict[str, float] = defaultdict(float)
    for spec in specs:
        widest[spec.module] = max(widest[spec.module], ranges.get(spec.name, 0.0))
    return {spec.name: widest[spec.module] for spec in specs if spec.is_layer_matrix} | ranges


class _Peaks:
    def __init__(self) -> None:
        self.largest: dict[str, float] = {}
        self._lock = threading.Lock()

    def note(self, name: str, values: Array) -> None:
        peak = float(np.maximum(values.max(), -values.min()))
        if not math.isfinite(peak):
            raise InputError(
                f"On the calibration text, the values that reach {name} are not finite. The model is unsound."
            )
        with self._lock:
            self.largest[name] = max(peak, self.largest.get(name, 0.0))


class _MeasuringWeights(Weights):
    def __init__(self, model: DecoderModel, specs: Sequence[TensorSpec], peaks: _Peaks) -> None:
        super().__init__(model, 0, None)
        self._keeps = sum(math.prod(spec.shape) for spec in specs) * F32.itemsize <= KEEP_BYTES
        self._peaks, self._reading = peaks, threading.Lock()

    def product(self, name: str, x: Array, by_tokens: bool = False) -> Array:
        check_stop()
        self._peaks.note(name, x)
        return x @ self.whole(name).T if self._keeps else super().product(name, x, by_tokens)

    def whole(self, name: str) -> Array:
        with self._reading:
            return super().whole(name)


class _MeasuringState(State):
    """One whole sequence. Keys and values that later layers use go into `arrays`, with the hidden states."""

    def __init__(self, rows: slice, arrays: dict[str, Array], peaks: _Peaks, is_shared: bool) -> None:
        super().__init__()
        self.length = rows.stop - rows.start
        self.positions = np.arange(self.length)
        self._rows, self._arrays, self._peaks, self._is_shared = rows, arrays, peaks, is_shared

    def cached(self, name: str, new: Array) -> Array:
        self._peaks.note(name, new)
        if self._is_shared:
            _array_for(self._arrays, name, new, len(self._arrays[_HIDDEN]))[self._rows] = new
        return new

    def held(self, name: str) -> Array:
        return self._arrays[name][self._rows]
