"""What a model knows of quantisation besides its weights, which carry their own codes and scales."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ..tensors.measured import Measured
from ..tensors.tensor import Tensor
from .checkpoint import Checkpoint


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
    base: Checkpoint | None = None
    """The quantised checkpoint that was multiplied out so that an adapter could be merged."""
    ranges: Ranges | None = None
    """Set by --calibrate."""
