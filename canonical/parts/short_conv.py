"""The gated short convolution of LFM2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from .base import Feature, Op
from .tensor_spec import TensorSpec, weight_and_bias


@dataclass(frozen=True)
class ShortConv(Op):
    """B, C, x = in(input); result = out(C * conv(B * x)), with no activation."""

    conv_width: int
    """How many tokens the causal convolution sees."""
    bias: bool = False
    """On the convolution and on both projections."""

    NAME = "short_conv"
    GROUP = "short_conv"
    MIXES_TOKENS = True
    FREE_FIELDS = ("bias",)
    POSITIVE = ("conv_width",)
    FEATURES = (Feature("short-conv", "gated short convolutions"),)

    def state_values(self, hidden_size: int) -> int:
        """What a sequence in progress keeps: the convolution's earlier inputs."""
        return (self.conv_width - 1) * hidden_size

    def tensors(self, name: str, hidden_size: int) -> Iterator[TensorSpec]:
        yield from weight_and_bias(f"{name}.in", (3 * hidden_size, hidden_size), self.bias, "linear")
        yield from weight_and_bias(f"{name}.conv", (hidden_size, self.conv_width), self.bias, "other")
        yield from weight_and_bias(f"{name}.out", (hidden_size, hidden_size), self.bias, "linear", is_output=True)
