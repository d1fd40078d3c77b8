"""The graph of an `Mlp`."""

from __future__ import annotations

from ...canonical.parts.mlp import Activation, Mlp
from .builder import Builder


def mlp(builder: Builder, name: str, mlp: Mlp, x: str) -> str:
    inner = activate(builder, mlp.activation, builder.linear(f"{name}.{'gate' if mlp.gated else 'up'}", x))
    if mlp.gated:
        inner = builder.op("Mul", inner, builder.linear(f"{name}.up", x))
    return builder.linear(f"{name}.down", inner)


def activate(builder: Builder, kind: Activation, x: str) -> str:
    match kind:
        case "silu":
            return builder.op("Mul", x, builder.op("Sigmoid", x))
        case "quick-gelu":
            return builder.op("Mul", x, builder.op("Sigmoid", builder.op("Mul", x, builder.number(1.702))))
        case "gelu-erf" | "gelu-tanh":
            return builder.op("Gelu", x, approximate="tanh" if kind == "gelu-tanh" else "none")
        case "relu" | "relu2":
            x = builder.op("Relu", x)
            return builder.op("Mul", x, x) if kind == "relu2" else x
        case "xielu":
            raise AssertionError("The target does not list this feature.")
