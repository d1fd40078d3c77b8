"""What a sequence in progress remembers."""

from __future__ import annotations

import numpy as np

from ...tensors.arrays import join, zeros
from ...tensors.dtypes import Array
from .weights import Hooks


class State:
    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self.positions: Array = np.empty(0, np.int64)
        """Of every token so far, those that are being run included."""
        self.length = 0
        """What the sequence will have once all that was fed has run. Rope scaling may depend on it."""
        self.recurrent: dict[str, Array] = {}
        """By name, what recurrent ops carry from token to token."""
        self.layer_input: Array = np.empty(0)
        """The per-layer embeddings of the tokens that are being run, for the layer that they have reached."""
        self.ids: list[int] = []
        """Of the tokens that are being run."""
        self.picks: Array = np.empty(0, np.int64)
        """For each of them, the keys that the latest indexer picked."""
        self.cache: dict[str, Array] = {}

    def cached(self, name: str, new: Array) -> Array:
        """Append the new tokens' rows to a cache that doubles as it fills, and return all that it holds."""
        new, total = self._hooks.on_cache(name, new), len(self.positions)
        held = self.cache.setdefault(name, new)
        if len(held) < total:
            held = self.cache[name] = join([held, zeros((max(len(new), len(held)), *new.shape[1:]), like=new)])
        held[total - len(new) : total] = new
        return held[:total]

    def held(self, name: str) -> Array:
        """All of a cache that an earlier layer has already added the new tokens to."""
        return self.cache[name][: len(self.positions)]
