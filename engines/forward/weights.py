"""A model's weights as the forward pass uses them: in fp32, and in blocks of rows to bound memory."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from ...canonical.model import DecoderModel
from ...canonical.parts.norm import Norm
from ...storage.stopping import check_stop
from ...tensors.dtypes import F32, Array
from ...tensors.scratch import scratch

_BLOCK_BYTES = 4 << 20


class Hooks(NamedTuple):
    """Where a caller may watch or change the forward pass. Each takes a name and values, and returns the values."""

    on_input: Callable[[str, Array], Array] = lambda matrix, x: x
    on_cache: Callable[[str, Array], Array] = lambda name, new: new
    """For what enters the kv cache, by a name such as "layers.0.attn.k"."""


class Weights:
    def __init__(self, model: DecoderModel, hooks: Hooks, keeps: bool = False, pool: Executor | None = None) -> None:
        """With `keeps`, each tensor is read once and then held."""
        self._model, self._hooks, self._keeps, self._pool = model, hooks, keeps, pool
        self._reading = threading.Lock()
        self._kept: dict[str, Array] = {}

    def linear(self, module: str, x: Array) -> Array:
        result = self.product(f"{module}.weight", x)
        if f"{module}.bias" in self._model.tensors:
            result += self.whole(f"{module}.bias")
        return result

    def norm(self, module: str, norm: Norm, x: Array, groups: int = 1) -> Array:
        """With `groups`, each of that many runs of the last axis is normalised alone."""
        runs = x.reshape(*x.shape[:-1], groups, -1)
        if norm.kind == "layer":
            runs = runs - runs.mean(axis=-1, keepdims=True)
        x = (runs / np.sqrt(np.square(runs).mean(axis=-1, keepdims=True) + norm.eps)).reshape(x.shape)
        if norm.gain:
            gain = self.whole(f"{module}.weight")
            x *= gain + 1 if norm.offset else gain
        if norm.bias:
            x += self.whole(f"{module}.bias")
        return np.asarray(x)

    def product(self, name: str, x: Array, by_tokens: bool = False) -> Array:
        """x @ weight.T, streamed as its transpose so that each block of the weight fills whole rows.

        With `by_tokens`, each token's results lie together in memory instead.
        """
        check_stop()
        x = self._hooks.on_input(name, x)
        if self._keeps:
            return x @ self.whole(name).T
        weight = self._model[name]
        columns, result = np.ascontiguousarray(x.T), np.empty((weight.rows, len(x)), F32, "F" if by_tokens else "C")
        step = max(1, _BLOCK_BYTES // (weight.columns * F32.itemsize))

        def multiply(row: int) -> None:
            out = result[row : row + step]
            with scratch((len(out), weight.columns), F32) as block, np.errstate(all="ignore"):
                weight.read_into(block, row)
                np.matmul(block, columns, out=out)

        list((self._pool.map if self._pool and weight.rows > step else map)(multiply, range(0, weight.rows, step)))
        return result.T

    def rows(self, name: str, indices: Sequence[int]) -> Array:
        return self._model[name].take(indices).numpy(F32)

    def whole(self, name: str) -> Array:
        if not self._keeps:
            return self._model[name].numpy(F32)
        with self._reading:
            if name not in self._kept:
                self._kept[name] = self._model[name].numpy(F32)
        return self._kept[name]
