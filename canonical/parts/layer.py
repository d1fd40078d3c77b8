"""How ops are wired into a layer: their norms, and the residual stream."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ...common.errors import UnsupportedError
from .attention import Attention
from .base import Feature, Op, Part
from .experts import Experts
from .mlp import Mlp
from .norm import Norm
from .streams import GatedStreams, Streams
from .tensor_spec import TensorSpec, tensor


@dataclass(frozen=True)
class Sublayer(Part):
    """x = on_sum(x + scale * after(op(before(x)))), leaving out the norms that it lacks."""

    op: Op
    before: Norm | None = None
    after: Norm | None = None
    on_sum: Norm | None = None
    scale: float = 1.0
    streams: Streams | GatedStreams | None = None
    """With them, the op reads a mix of several residual streams, and its result joins each."""

    NEEDS_FEATURE = False
    FREE_FIELDS = ("before",)
    POSITIVE = ("scale",)
    FEATURES = (
        Feature("post-norm", "post-norm blocks", "on_sum"),
        Feature("output-norms", "norms on the attention and MLP outputs", "after"),
        Feature("residual-scale", "a scale on what joins the residual", "scale"),
        Feature("hyper-connections", "several residual streams", "streams"),
    )

    @property
    def norm_name(self) -> str:
        """That of `before`, or of `on_sum`."""
        return f"{self.op.NAME}_norm"

    @property
    def out_norm_name(self) -> str:
        """That of `after`."""
        return f"{self.op.NAME}_out_norm"

    @property
    def streams_name(self) -> str:
        return f"{self.op.NAME}_streams"

    def tensors(self, hidden_size: int) -> Iterator[TensorSpec]:
        if self.streams:
            yield from self.streams.tensors(self.streams_name, hidden_size)
        if norm := self.before or self.on_sum:
            yield from norm.tensors(self.norm_name, hidden_size)
        yield from self.op.tensors(self.op.NAME, hidden_size)
        if self.after:
            yield from self.after.tensors(self.out_norm_name, hidden_size)

    def faults(self) -> Iterator[str]:
        if self.before and self.on_sum:
            yield "a sublayer has norms both before it and on the sum"


def _has_own_norms(layer: Layer) -> bool:
    return layer.parallel and any(each.before for each in layer.sublayers[1:])


def _lacks_input_norm(layer: Layer) -> bool:
    return not all(each.before or each.on_sum for each in layer.sublayers[: 1 if layer.parallel else None])


def _has_other_sublayers(layer: Layer) -> bool:
    return [op.MIXES_TOKENS for op in layer.ops] != [True, False]


@dataclass(frozen=True)
class Layer(Part):
    sublayers: tuple[Sublayer, ...]
    parallel: bool = False
    """Whether all sublayers read the layer's input. One without a `before` then shares that of the one before it."""
    gain: bool = False
    """Whether one learned number multiplies the layer's output, residual and all."""

    NEEDS_FEATURE = False
    FEATURES = (
        Feature("parallel-block", "attention and MLP side by side", "parallel"),
        Feature("parallel-norms", "a norm for each of two sublayers that stand side by side", when=_has_own_norms),
        Feature("no-input-norm", "sublayers without a norm before them", when=_lacks_input_norm),
        Feature("other-sublayers", "layers that are not one token mixer and one MLP", when=_has_other_sublayers),
        Feature("layer-gain", "a learned scale on each layer's output", "gain"),
    )

    @property
    def ops(self) -> tuple[Op, ...]:
        return tuple(each.op for each in self.sublayers)

    @property
    def attention(self) -> Attention:
        """For code that handles only layers which have one."""
        for op in self.ops:
            if isinstance(op, Attention):
                return op
        raise UnsupportedError("This model has a layer without plain attention.")

    @property
    def mlp(self) -> Mlp:
        """The MLP, or the form of each expert. For code that handles only layers which have either."""
        for op in self.ops:
            if isinstance(op, Mlp | Experts):
                return op.expert if isinstance(op, Experts) else op
        raise UnsupportedError("This model has a layer without an MLP.")

    @property
    def experts(self) -> Experts | None:
        return next((op for op in self.ops if isinstance(op, Experts)), None)

    def tensors(self, hidden_size: int) -> Iterator[TensorSpec]:
        for sublayer in self.sublayers:
            yield from sublayer.tensors(hidden_size)
        if self.gain:
            yield tensor("gain", "weight", (1,), "other")

    def faults(self) -> Iterator[str]:
        names = [op.NAME for op in self.ops]
        if not names or len(set(names)) < len(names):
            yield f"a layer has the sublayers [{', '.join(names)}]"
        if self.parallel and any(each.on_sum for each in self.sublayers):
            yield "a parallel layer has a norm on the sum"
        if any(each.streams and (self.parallel or each.on_sum) for each in self.sublayers):
            yield "a layer with several residual streams is parallel, or has a norm on the sum"
