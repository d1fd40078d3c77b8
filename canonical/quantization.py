"""What a model knows of quantisation besides its weights, which carry their own codes and scales."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ..tensors.measured import Measured
from ..tensors.tensor import Tensor

DEQUANTISED = "dequantised"
"""The code of a reader's warning that it multiplies weights out. It does not hold where an export keeps them."""
SCALES_LEFT_OUT = "run-time-scales-left-out"


@dataclass(frozen=True)
class Ranges:
    """The largest magnitudes that calibration saw. They are lazy, so a plan is made before any data is run."""

    measure: Callable[[], Mapping[str, float]] = dict
    """Gives them by the name of the matrix whose input it was, and as "layers.N.attn.k" and ".v" for the cache.

    The default is no data at all, which is enough to plan with.
    """

    def peak(self, names: Sequence[str]) -> Tensor:
        """The largest among `names`."""
        return Measured(lambda: max(self.measure()[name] for name in names), f"The calibrated range of {names[0]}")


@dataclass(frozen=True)
class Quantization:
    kv_scales: Mapping[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """By layer, the scales of keys and of values, if the source declares a cache in fp8."""
    by_builder: str | None = None
    """The scheme to which the source tells its consumer to round weights that it stores as floats."""
    ranges: Ranges | None = None
    """Set by --calibrate."""
