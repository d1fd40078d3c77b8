"""The feed-forward network."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from .base import Feature, Op
from .tensor_spec import TensorSpec, tensor, weight_and_bias

Activation = Literal["silu", "gelu-erf", "gelu-tanh", "quick-gelu", "relu", "relu2", "xielu"]
XIELU = ("alpha_p", "alpha_n", "beta", "eps")
"""The numbers that shape xIELU, each a tensor of its own. Training changes the first two."""


def _activation(name: Activation) -> Feature:
    return Feature(name, f"the {name} activation", "activation", name)


@dataclass(frozen=True)
class Mlp(Op):
    """down(act(gate(x)) * up(x)) if gated, else down(act(up(x)))."""

    width: int
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False
    limit: float | None = None
    """Before anything else, gate(x) is clamped to at most this, and up(x) to plus or minus this."""
    up_offset: float = 0.0
    """Added to up(x), after that clamp."""
    limits_activation: bool = False
    """Whether `limit` clamps act(gate(x)) instead of gate(x)."""

    NAME = "mlp"
    GROUP = "mlp"
    MIXES_TOKENS = False
    NEEDS_FEATURE = False
    POSITIVE = ("width", "limit")
    FEATURES = (
        Feature("ungated-mlp", "an MLP without a gate", "gated"),
        Feature("mlp-bias", "MLP biases", "bias"),
        _activation("gelu-erf"),
        _activation("gelu-tanh"),
        _activation("quick-gelu"),
        _activation("relu"),
        _activation("relu2"),
        _activation("xielu"),
        Feature("mlp-limit", "a clamp within the MLP", "limit"),
        Feature("mlp-up-offset", "an offset on the MLP's up projection", "up_offset"),
        Feature("mlp-activation-limit", "a clamp after the MLP's activation", "limits_activation"),
    )

    def tensors(self, name: str, hidden_size: int) -> Iterator[TensorSpec]:
        if self.gated:
            yield from weight_and_bias(f"{name}.gate", (self.width, hidden_size), self.bias, "mlp")
        yield from weight_and_bias(f"{name}.up", (self.width, hidden_size), self.bias, "mlp")
        for number in XIELU if self.activation == "xielu" else ():
            yield tensor(f"{name}.{number}", "weight", (1,), "other", keeps_precision=True)
        yield from weight_and_bias(f"{name}.down", (hidden_size, self.width), self.bias, "mlp", is_output=True)

    def faults(self) -> Iterator[str]:
        if not self.gated and (self.limit or self.up_offset):
            yield "an MLP without a gate has a limit or an offset"
        if self.gated and self.activation == "xielu":
            yield "an MLP with xIELU has a gate"
