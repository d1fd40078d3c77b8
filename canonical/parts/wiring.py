"""The usual ways to wire a layer, with one kind of norm throughout.

Families and formats describe their layers in these terms. A target with one fixed kind of layer reads a model in them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from .base import Op, Part
from .layer import Layer, Sublayer
from .norm import Norm
from .streams import GatedStreams, Streams

Placement = Literal["pre", "post", "parallel", "parallel-own-norms", "none"]


@dataclass(frozen=True)
class Wiring(Part):
    """Where the norms stand, by `placement`:

    pre: x += attn(attn_norm(x)); x += mlp(mlp_norm(x))
    post: x = attn_norm(x + attn(x)); x = mlp_norm(x + mlp(x))
    parallel: n = attn_norm(x); x += attn(n) + mlp(n)
    parallel-own-norms: x += attn(attn_norm(x)) + mlp(mlp_norm(x))
    none: x += attn(x); x += mlp(x)
    """

    norm: Norm
    placement: Placement = "pre"
    output_norms: bool = False
    """Whether each op's result is normalised too, before it joins the residual."""
    scale: float = 1.0
    """Multiplies what joins the residual."""
    layer_gain: bool = False
    """Whether one learned number multiplies the layer's output."""
    streams: Streams | GatedStreams | None = None

    GROUP = "wiring"

    def layer(self, *ops: Op) -> Layer:
        sublayers = tuple(self._sublayer(op, is_first=index == 0) for index, op in enumerate(ops))
        return Layer(sublayers, parallel=self.placement.startswith("parallel"), gain=self.layer_gain)

    def _sublayer(self, op: Op, is_first: bool) -> Sublayer:
        has_before = self.placement in ("pre", "parallel-own-norms") or (self.placement == "parallel" and is_first)
        return Sublayer(
            op,
            before=self.norm if has_before and op.takes_input_norm else None,
            after=self.norm if self.output_norms else None,
            on_sum=self.norm if self.placement == "post" else None,
            scale=self.scale,
            streams=None if op.READS_ALL_STREAMS else self.streams,
        )

    @classmethod
    def of(cls, layer: Layer) -> Wiring | None:
        """The wiring that makes exactly this layer from its ops, if any does."""
        first = layer.sublayers[0]
        norm = first.before or first.on_sum or first.after or Norm()
        output_norms = first.after is not None
        rest = (output_norms, first.scale, layer.gain, layer.sublayers[-1].streams)
        candidates = (cls(norm, placement, *rest) for placement in get_args(Placement))
        return next((wiring for wiring in candidates if wiring.layer(*layer.ops) == layer), None)
