"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen 3.5."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from .base import Feature, Op
from .norm import Norm
from .tensor_spec import TensorSpec, tensor

UNIT_EPSILON = 1e-6
"""unit(x) = x / sqrt(sum(x * x) + UNIT_EPSILON)."""


@dataclass(frozen=True)
class DeltaNet(Op):
    """Each value head keeps a state of [key_dim, value_dim], however long the sequence.

    q, k, v = silu(conv([q(x), k(x), v(x)]))
    q, k = unit(q) / sqrt(key_dim), unit(k)
    state *= exp(-exp(decay) * softplus(step(x)))
    state += outer(k, sigmoid(beta(x)) * (v - k @ state))
    result = out(norm(q @ state) * silu(gate(x)))
    """

    key_heads: int
    value_heads: int
    """Each run of value_heads / key_heads of them shares one q and one k."""
    key_dim: int
    value_dim: int
    conv_width: int
    """How many tokens the causal convolution sees."""
    norm: Norm
    """On each head alone, with one gain for all."""
    sigmoid_gate: bool = False
    """Whether a sigmoid takes the place of silu in the last line."""

    NAME = "delta"
    GROUP = "delta"
    MIXES_TOKENS = True
    POSITIVE = ("key_heads", "value_heads", "key_dim", "value_dim", "conv_width")
    FEATURES = (
        Feature("delta-net", "Gated DeltaNet layers"),
        Feature("delta-sigmoid-gate", "a sigmoid gate on DeltaNet's output", "sigmoid_gate"),
    )

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def conv_channels(self) -> int:
        """Those of q, k and v."""
        return 2 * self.key_width + self.value_width

    def state_values(self, hidden_size: int) -> int:
        """What a sequence in progress keeps: the heads' states, and the convolution's earlier inputs."""
        return self.value_width * self.key_dim + (self.conv_width - 1) * self.conv_channels

    def tensors(self, name: str, hidden_size: int) -> Iterator[TensorSpec]:
        widths = {"q": self.key_width, "k": self.key_width, "v": self.value_width, "gate": self.value_width}
        for module, rows in (widths | {"beta": self.value_heads, "step": self.value_heads}).items():
            yield tensor(f"{name}.{module}", "weight", (rows, hidden_size), "linear", heads=self.key_heads)
        yield tensor(f"{name}.step", "bias", (self.value_heads,), "other", keeps_precision=True)
        yield tensor(f"{name}.decay", "weight", (self.value_heads,), "other", keeps_precision=True)
        yield tensor(f"{name}.conv", "weight", (self.conv_channels, self.conv_width), "other")
        yield from self.norm.tensors(f"{name}.gated_norm", self.value_dim)
        yield tensor(f"{name}.out", "weight", (hidden_size, self.value_width), "linear", is_output=True)

    def faults(self) -> Iterator[str]:
        if self.value_heads % self.key_heads:
            yield f"{self.value_heads} value heads cannot share {self.key_heads} key heads evenly"
