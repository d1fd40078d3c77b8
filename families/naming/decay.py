"""A step for formats that store a recurrence's decay ready to use."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...tensors.dtypes import F64, Array
from ...tensors.tensor import Tensor
from .steps import Specs, Step


@dataclass(frozen=True)
class NegativeExponential(Step):
    """The tensors of `modules` are stored as -exp(value), in fp32."""

    modules: tuple[str, ...]

    def applies(self, specs: Specs) -> bool:
        return specs[0].module in self.modules

    def write(self, tensor: Tensor, specs: Specs) -> Tensor:
        return tensor.map(_negative_exponential)

    def read(self, tensor: Tensor, specs: Specs) -> Tensor:
        logarithms = tensor.map(_logarithm_of_negative)
        logarithms.unchecked = True
        return logarithms


def _negative_exponential(values: Array) -> Array:
    return -np.exp(values.astype(F64))


def _logarithm_of_negative(values: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.log(-values.astype(F64))
