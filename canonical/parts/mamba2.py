"""The Mamba 2 state-space layer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from .base import Feature, Op
from .norm import Norm
from .tensor_spec import TensorSpec, tensor, weight_and_bias


@dataclass(frozen=True)
class Mamba2(Op):
    """Each head keeps a state of [head_dim, state_size], however long the sequence.

    gate, xBC, dt = in(input)
    x, B, C = silu(conv(xBC))
    step = clamp(softplus(dt + step.bias), least_step, most_step)
    state = state * exp(-step * exp(decay)) + step * outer(x, B)
    result = out(norm((state @ C + skip * x) * silu(gate)))
    """

    heads: int
    head_dim: int
    state_size: int
    groups: int
    """The heads of a group share B and C."""
    conv_width: int
    """How many tokens the causal convolution sees."""
    norm: Norm
    norm_groups: int
    """The norm takes this many runs of channels, each alone."""
    conv_bias: bool = True
    bias: bool = False
    """On the projections in and out."""
    least_step: float = 0.0
    most_step: float | None = None

    NAME = "mamba"
    GROUP = "mamba"
    MIXES_TOKENS = True
    FREE_FIELDS = ("conv_bias", "bias", "least_step", "most_step")
    POSITIVE = ("heads", "head_dim", "state_size", "groups", "norm_groups", "conv_width", "most_step")
    FEATURES = (Feature("mamba2", "Mamba 2 state-space layers"),)

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def conv_channels(self) -> int:
        """Those of x, B and C."""
        return self.width + 2 * self.groups * self.state_size

    def state_values(self, hidden_size: int) -> int:
        """What a sequence in progress keeps: the heads' states, and the convolution's earlier inputs."""
        return self.width * self.state_size + (self.conv_width - 1) * self.conv_channels

    def tensors(self, name: str, hidden_size: int) -> Iterator[TensorSpec]:
        projected = self.width + self.conv_channels + self.heads
        yield from weight_and_bias(f"{name}.in", (projected, hidden_size), self.bias, "linear")
        yield from weight_and_bias(f"{name}.conv", (self.conv_channels, self.conv_width), self.conv_bias, "other")
        yield tensor(f"{name}.step", "bias", (self.heads,), "other", keeps_precision=True)
        yield tensor(f"{name}.decay", "weight", (self.heads,), "other", keeps_precision=True)
        yield tensor(f"{name}.skip", "weight", (self.heads,), "other", keeps_precision=True)
        yield from self.norm.tensors(f"{name}.gated_norm", self.width)
        yield from weight_and_bias(f"{name}.out", (hidden_size, self.width), self.bias, "linear", is_output=True)

    def faults(self) -> Iterator[str]:
        if self.heads % self.groups or self.width % self.norm_groups:
            yield f"{self.heads} Mamba heads do not make {self.groups} equal groups"
