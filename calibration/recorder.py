"""The hooks that note what reaches each matrix of a layer, and the kv cache."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ..canonical.parts.tensor_spec import TensorSpec
from ..common.errors import InputError
from ..quantization.algorithms.gptq import without_giants
from ..quantization.statistics import Importance
from ..tensors.arrays import namespace, to_numpy
from ..tensors.dtypes import F32, F64, Array
from .cache import Saved
from .hessians import Chunk, InputsFile


@dataclass
class _Input:
    values: Array
    peak: float
    squares: Array
    chunk: Chunk | None = None


class _Latest(threading.local):
    """Matrices that share an input take it one after the other, so it is measured and stored once."""

    input: _Input | None = None


class Recorder:
    def __init__(self, file: InputsFile | None = None, for_hessians: Collection[str] = ()) -> None:
        """The inputs of the matrices named in `for_hessians` go to `file`."""
        self._file, self._for_hessians = file, for_hessians
        self._lock = threading.Lock()
        self._latest = _Latest()
        self._peaks: dict[str, float] = defaultdict(float)
        self._tokens: dict[str, int] = defaultdict(int)
        self._squares: dict[str, Array | float] = defaultdict(float)
        self.chunks: dict[str, list[Chunk]] = defaultdict(list)

    def on_input(self, name: str, x: Array) -> Array:
        seen = self._latest.input
        if seen is None or seen.values is not x:
            squares = to_numpy(namespace(x).einsum("ij,ij->j", x, x))
            # In fp64, the sum of a few fp32 numbers does not depend on the order in which threads add them.
            seen = self._latest.input = _Input(x, _peak(name, x), squares.astype(F64))
        with self._lock:
            self._peaks[name] = max(self._peaks[name], seen.peak)
            self._tokens[name] += len(x)
            self._squares[name] += seen.squares
        if self._file and name in self._for_hessians:
            seen.chunk = seen.chunk or self._file.append(without_giants(to_numpy(x)))
            with self._lock:
                self.chunks[name].append(seen.chunk)
        return x

    def on_cache(self, name: str, new: Array) -> Array:
        peak = _peak(name, new)
        with self._lock:
            self._peaks[name] = max(self._peaks[name], peak)
        return new

    def findings(self, specs: Sequence[TensorSpec]) -> Findings:
        """An expert that no token chose gets the widest range of its layer's others, as in ModelOpt."""
        widest: dict[str, float] = defaultdict(float)
        for spec in specs:
            widest[spec.module] = max(widest[spec.module], self._peaks.get(spec.name, 0.0))
        unseen = {spec.name: widest[spec.module] for spec in specs if spec.is_layer_matrix}
        importance = {
            name: Importance(np.asarray(self._squares[name] / tokens, F32), tokens)
            for name, tokens in self._tokens.items()
        }
        return Findings(unseen | self._peaks, importance)


def _peak(name: str, values: Array) -> float:
    high, low = float(values.max()), float(values.min())
    if not math.isfinite(high - low):
        raise InputError(f"In calibration, the values that reach {name} are not finite. The model is unsound.")
    return max(high, -low)


@dataclass(frozen=True)
class Findings:
    """What calibration found in one layer, by the name of each matrix."""

    ranges: dict[str, float]
    importance: dict[str, Importance]

    def to_saved(self) -> Saved:
        tokens = {name: each.tokens for name, each in self.importance.items()}
        return Saved([self.ranges, tokens], {name: each.mean_squares for name, each in self.importance.items()})

    @classmethod
    def from_saved(cls, saved: Saved) -> Findings:
        ranges, tokens = saved.header
        return cls(ranges, {name: Importance(saved.arrays[name], count) for name, count in tokens.items()})
