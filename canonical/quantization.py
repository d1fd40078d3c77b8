"""What a model knows of quantisation besides its weights, which carry their own codes and scales."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..quantization.schemes import Scheme
from ..quantization.statistics import Measurements
from ..tensors.tensor import Tensor
from .checkpoint import Checkpoint

if TYPE_CHECKING:
    from ..quantization.budget import Choice


@dataclass(frozen=True)
class Quantization:
    kv_scales: Mapping[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """By layer, the scales of keys and of values, if the source declares a cache in fp8."""
    by_builder: Scheme | None = None
    """The scheme to which the source tells its consumer to round weights that it stores as floats."""
    base: Checkpoint | None = None
    """The quantised checkpoint that was dequantised so that an adapter could be merged."""
    measurements: Measurements = field(default_factory=Measurements)
    """Set by --calibrate."""
    choice: Choice = field(default_factory=dict)
    """Set by --quant auto. A unit that it does not name gets its smallest scheme."""
