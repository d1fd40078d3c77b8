"""Ways for attention to know positions other than rope."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .base import Feature, Part


@dataclass(frozen=True)
class Alibi(Part):
    """Each head lowers a score by its slope times the distance from the query back to the key."""

    max_bias: float = 8.0
    """The smallest slope is 2 ** -max_bias."""
    scaled: bool = False
    """Whether the attention scale multiplies the slopes too, as in Falcon."""

    NEEDS_FEATURE = False
    POSITIVE = ("max_bias",)
    FEATURES = (
        Feature("alibi-max-bias", "ALiBi with slopes of its own", "max_bias"),
        Feature("scaled-alibi", "ALiBi under the attention scale", "scaled"),
    )

    def slopes(self, heads: int, score_scale: float) -> NDArray[np.float64]:
        """A geometric series. A head count that is no power of two takes every second of a longer one first."""
        length = 1 << (heads - 1).bit_length()
        series = np.exp2(-self.max_bias * np.arange(1, length + 1, dtype=np.float64) / length)
        slopes = series if length == heads else np.concatenate([series[1::2], series[::2]])[:heads]
        return slopes * (score_scale if self.scaled else 1.0)


@dataclass(frozen=True)
class QueryTemperature(Part):
    """Multiplies the query at position p by 1 + strength * ln(1 + floor((p + offset) / period))."""

    strength: float
    period: int
    offset: int = 0

    NEEDS_FEATURE = False
    FREE_FIELDS = ("offset",)
    POSITIVE = ("period",)

    def factors(self, positions: NDArray[np.int64]) -> NDArray[np.float64]:
        return np.asarray(1 + self.strength * np.log1p((positions + self.offset) // self.period), np.float64)
