"""RMSNorm and LayerNorm."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from .base import Feature, Part
from .tensor_spec import TensorSpec, tensor


@dataclass(frozen=True)
class Norm(Part):
    kind: Literal["rms", "layer"] = "rms"
    """A layer norm subtracts the mean first."""
    eps: float = 1e-5
    gain: bool = True
    """Whether a weight multiplies the result."""
    offset: bool = False
    """The gain is 1 + weight."""
    bias: bool = False

    GROUP = "norm"
    NEEDS_FEATURE = False
    FREE_FIELDS = ("eps",)
    POSITIVE = ("eps",)
    FEATURES = (
        Feature("layer-norm", "LayerNorm", "kind", "layer"),
        Feature("norm-offset", "norm gains stored as weight + 1", "offset"),
        Feature("no-norm-gain", "norms without a gain", "gain"),
        Feature("rms-norm-bias", "RMSNorm with a bias", "bias", when=lambda n: n.kind == "rms" and n.bias),
        Feature("no-norm-bias", "LayerNorm without a bias", "bias", when=lambda n: n.kind == "layer" and not n.bias),
    )

    def tensors(self, name: str, width: int, **details: Any) -> Iterator[TensorSpec]:
        if self.gain:
            yield tensor(name, "weight", (width,), "norm", **details)
        if self.bias:
            yield tensor(name, "bias", (width,), "norm", **details)

    def faults(self) -> Iterator[str]:
        if self.offset and not self.gain:
            yield "a norm without a gain has an offset on it"


def layer_norm(eps: float = 1e-5) -> Norm:
    """The usual LayerNorm, which has a bias."""
    return Norm("layer", eps, bias=True)
