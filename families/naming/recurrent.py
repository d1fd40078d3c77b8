"""Steps for formats that store a recurrent layer ready to use, as GGUF does."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...canonical.config import Config
from ...canonical.parts.delta_net import DeltaNet
from ...tensors.compose import concat, split
from ...tensors.dtypes import F64, Array
from ...tensors.tensor import Tensor
from . import Naming
from .steps import Specs, Step


@dataclass(frozen=True)
class NegativeExponential(Step):
    """The tensors of `modules` are stored as -exp(value), in fp32."""

    modules: tuple[str, ...]

    def applies(self, specs: Specs) -> bool:
        return specs[0].module in self.modules

    def write(self, tensor: Tensor, specs: Specs) -> Tensor:
        return tensor.map(lambda values: -np.exp(values.astype(F64)))

    def read(self, tensor: Tensor, specs: Specs) -> Tensor:
        logarithms = tensor.map(_logarithm_of_negative)
        logarithms.unchecked = True
        return logarithms


def _logarithm_of_negative(values: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.log(-values.astype(F64)))


@dataclass(frozen=True)
class TileValueHeads(Step):
    """DeltaNet's value heads take turns among the key heads, instead of lying in a run for each."""

    delta: DeltaNet

    KEEPS_MATRIX = True

    def applies(self, specs: Specs) -> bool:
        has_one_order = self.delta.value_heads == self.delta.key_heads
        return not has_one_order and specs[0].module.startswith("delta.") and specs[0].role != "norm"

    def write(self, tensor: Tensor, specs: Specs) -> Tensor:
        return self._reordered(tensor, specs, self._heads())

    def read(self, tensor: Tensor, specs: Specs) -> Tensor:
        return self._reordered(tensor, specs, np.argsort(self._heads()))

    def _heads(self) -> Array:
        return np.arange(self.delta.value_heads).reshape(self.delta.key_heads, -1).T.ravel()

    def _reordered(self, tensor: Tensor, specs: Specs, heads: Array) -> Tensor:
        if specs[0].is_output:
            by_head = split(tensor, len(heads), axis=1)
            return concat([by_head[head] for head in heads], axis=1)
        runs: list[Array] = []
        for spec in specs:
            of_keys = {"delta.q": spec.shape[0], "delta.k": spec.shape[0], "delta.conv": 2 * self.delta.key_width}
            start = sum(map(len, runs))
            kept, moved = np.split(start + np.arange(spec.shape[0]), [of_keys.get(spec.module, 0)])
            runs += [kept, moved.reshape(len(heads), len(moved) // len(heads))[heads].ravel()]
        return tensor.take(np.concatenate(runs))


def with_tiled_value_heads(naming: Naming, config: Config) -> Naming:
    """For `Naming.adapt`."""
    delta = config.find(DeltaNet)
    return naming.having({}, TileValueHeads(delta)) if delta else naming
