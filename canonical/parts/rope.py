"""Rotary positions: their parameters, and the frequencies that follow from them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from .base import Feature, Part


@dataclass(frozen=True)
class LinearScaling(Part):
    kind: ClassVar[str] = "linear"
    factor: float

    NEEDS_FEATURE = False
    POSITIVE = ("factor",)


@dataclass(frozen=True)
class DynamicScaling(Part):
    """Plain rope up to `original_context`; past it the base grows with the sequence."""

    kind: ClassVar[str] = "dynamic"
    factor: float
    original_context: int

    NEEDS_FEATURE = False
    POSITIVE = ("factor", "original_context")


@dataclass(frozen=True)
class Llama3Scaling(Part):
    kind: ClassVar[str] = "llama3"
    factor: float
    original_context: int
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    NEEDS_FEATURE = False
    FREE_FIELDS = ("low_freq_factor", "high_freq_factor")
    POSITIVE = ("factor", "original_context")

    def faults(self) -> Iterator[str]:
        if self.high_freq_factor < self.low_freq_factor:
            yield "llama3 rope scaling needs a high_freq_factor no lower than its low_freq_factor"


@dataclass(frozen=True)
class YarnScaling(Part):
    kind: ClassVar[str] = "yarn"
    factor: float
    original_context: int
    magnitude: float
    """Multiplies cos and sin. Readers resolve it, so that no consumer needs the source's defaults."""
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True

    NEEDS_FEATURE = False
    FREE_FIELDS = ("beta_fast", "beta_slow", "truncate")
    POSITIVE = ("factor", "original_context")


@dataclass(frozen=True)
class LongRopeScaling(Part):
    """A divisor per frequency: `short` while the sequence fits `original_context`, then `long`."""

    kind: ClassVar[str] = "longrope"
    short: tuple[float, ...]
    long: tuple[float, ...]
    original_context: int
    magnitude: float

    NEEDS_FEATURE = False
    POSITIVE = ("original_context",)


RopeScaling = LinearScaling | DynamicScaling | Llama3Scaling | YarnScaling | LongRopeScaling


@dataclass(frozen=True)
class Rope(Part):
    """Rotates channel i of a head with channel i + dims/2; channels from `dims` on stay put."""

    theta: float
    dims: int
    scaling: RopeScaling | None = None
    still_pairs: int = 0
    """So many of the slowest pairs do not turn at all, as in Gemma 4's "proportional" rope."""

    NEEDS_FEATURE = False
    POSITIVE = ("theta",)
    FEATURES = (
        Feature("rope-scaling", "rope scaling", "scaling", droppable=True),
        Feature("proportional-rope", "rope without its slowest frequencies", "still_pairs"),
    )

    def faults(self) -> Iterator[str]:
        scaling, pairs = self.scaling, self.dims // 2
        if isinstance(scaling, LongRopeScaling) and {len(scaling.short), len(scaling.long)} != {pairs}:
            yield f"longrope has {len(scaling.short)} short and {len(scaling.long)} long factors, not {pairs}"

    @property
    def magnitude(self) -> float:
        """The factor on cos and sin."""
        return self.scaling.magnitude if isinstance(self.scaling, YarnScaling | LongRopeScaling) else 1.0

    def frequencies(self, length: int = 1) -> NDArray[np.float64]:
        """Radians per position for each pair of channels, in a sequence of `length` tokens."""
        scaling, theta = self.scaling, self.theta
        if isinstance(scaling, DynamicScaling) and length > scaling.original_context:
            growth = scaling.factor * length / scaling.original_context - scaling.factor + 1
            theta *= growth ** (self.dims / (self.dims - 2))
        plain = np.asarray(theta ** (-np.arange(0, self.dims, 2) / self.dims), np.float64)
        plain[len(plain) - self.still_pairs :] = 0
        match scaling:
            case LinearScaling():
                return plain / scaling.factor
            case LongRopeScaling():
                divisors = scaling.long if length > scaling.original_context else scaling.short
                return plain / np.array(divisors, np.float64)
            case Llama3Scaling():
                turns = scaling.original_context * plain / (2 * math.pi)
                span = scaling.high_freq_factor - scaling.low_freq_factor or 1e-30  # Llama 4 Scout has a sharp step.
                kept: NDArray[np.float64] = np.clip((turns - scaling.low_freq_factor) / span, 0, 1)
                return plain * (kept + (1 - kept) / scaling.factor)
            case YarnScaling():
                scaled = self._yarn_ramp(scaling)
                return plain * (1 - scaled + scaled / scaling.factor)
        return plain

    def _yarn_ramp(self, scaling: YarnScaling) -> NDArray[np.float64]:
        def pair_with(turns: float) -> float:
            return self.dims * math.log(scaling.original_context / (2 * math.pi * turns)) / (2 * math.log(self.theta))

        first, last = pair_with(scaling.beta_fast), pair_with(scaling.beta_slow)
        if scaling.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.dims - 1)
        return np.clip((np.arange(self.dims // 2, dtype=np.float64) - first) / (last - first or 0.001), 0, 1)


def rotary_share(dims: int, head_dim: int) -> float:
    """A factor that gives `dims` again when a loader multiplies the head size by it and rounds down."""
    share = dims / head_dim
    return share if int(head_dim * share) == dims else math.nextafter(share, 1)


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    """YaRN's default factor on cos and sin."""
    return 1.0 + 0.1 * weight * math.log(factor) if factor > 1 else 1.0


def longrope_magnitude(factor: float, original_context: int) -> float:
    """LongRoPE's default factor on cos and sin."""
    return math.sqrt(1 + math.log(factor) / math.log(original_context)) if factor > 1 else 1.0
