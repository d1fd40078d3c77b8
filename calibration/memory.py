"""How much memory calibration takes, and so how much of it may run at once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..canonical.config import Config
from ..canonical.parts.attention import Attention
from ..canonical.parts.indexers import Indexer
from ..canonical.parts.latent_attention import LatentAttention
from ..common.errors import import_extra
from ..engines.forward.memory import LIBRARY_BYTES, THREAD_BYTES, activations, widest
from ..tensors.dtypes import F32
from .deferred import Deferred
from .hessians import TOKENS_AT_ONCE

_KEEP_BYTES = 1 << 30
"""A layer's weights are read once if they take no more. Otherwise each sequence streams them."""
_SIDE_BY_SIDE_BYTES = 1 << 30
"""More is taken only by a Hessian that needs it alone."""
_SEQUENCES_ON_A_GPU = 4
"""Enough to feed it. Each takes some of its memory."""
_CUDA_BYTES = 1 << 30
"""CUDA loads each kernel into this process when it is first used."""
_BYTES_PER_WEIGHT = 28
"""While its rows are being rounded."""


@dataclass(frozen=True)
class Budget:
    threads: int
    device: str | None
    weights: int
    """The bytes for holding a layer's weights."""
    hessians: int

    @property
    def forward_threads(self) -> int:
        return min(self.threads, _SEQUENCES_ON_A_GPU) if self.device else self.threads


def hessian_bytes(columns: int) -> int:
    """The Hessian, which is factored in place, and the strips and inputs that are at work on it."""
    return columns * (4 * columns + 8 * TOKENS_AT_ONCE + 8192)


def strip_rows(columns: int) -> int:
    """Enough that products outweigh the Python between them."""
    return max(256, (1 << 19) // columns)


class Needs:
    def __init__(
        self, config: Config, sequences: Sequence[Sequence[int]], matrices: Sequence[Deferred], device: str | None
    ) -> None:
        self._device = device
        widths = {matrix.linear.weight.columns for matrix in matrices}
        self._hessian = max(map(hessian_bytes, widths), default=0)
        rounding = max((_strip_size(each) for each in matrices), default=0)
        running = max(map(len, sequences)) * activations(config)
        self._per_thread = max(running * F32.itemsize, rounding * _BYTES_PER_WEIGHT) + THREAD_BYTES
        self._fixed = sum(map(len, sequences)) * carried(config) * F32.itemsize + LIBRARY_BYTES
        self._on_gpu = device == "cuda"
        if self._on_gpu:  # It has the Hessians, and matrices pass through this process whole.
            self._fixed += _CUDA_BYTES
            self._hessian = max(widths, default=0) * 4 * TOKENS_AT_ONCE
            self._per_thread += widest(config) * config.hidden_size * F32.itemsize

    @property
    def least(self) -> int:
        return self._fixed + self._hessian + self._per_thread

    def budget(self, room: int | None, threads: int) -> Budget:
        """Threads come first. A layer's weights are let go before its Hessians are made, so they share the rest."""
        spare = math.inf if room is None else max(0, room - self.least)
        more_threads = int(min(threads - 1, spare / self._per_thread))
        if self._on_gpu:
            share = import_extra("torch", "torch").cuda.mem_get_info()[0] // 3
            return Budget(1 + more_threads, self._device, share, share)
        rest = self._hessian + spare - more_threads * self._per_thread
        return Budget(1 + more_threads, self._device, int(min(rest, _KEEP_BYTES)), int(min(rest, _SIDE_BY_SIDE_BYTES)))


def _strip_size(matrix: Deferred) -> int:
    weight = matrix.linear.weight
    return min(weight.rows // len(matrix.linear.distinct_inputs), strip_rows(weight.columns)) * weight.columns


def carried(config: Config) -> int:
    """The values that each token takes from layer to layer."""
    width = config.hidden_size * (config.head.streams.count if config.head.streams else 1)
    if any(latent.reuses_picks for latent in config.find_all(LatentAttention)):
        width += config.first(Indexer).picks
    if config.embedding.layer_inputs:
        width += len(config.layers) * config.embedding.layer_inputs.width
    shared = {each.kv_layer: each for each in config.find_all(Attention) if each.kv_layer is not None}
    return width + sum(2 * each.kv_heads * each.head_dim for each in shared.values())
