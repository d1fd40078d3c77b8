"""How far one model's logits are from another's."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..tensors.dtypes import F64, Array


class Distance(NamedTuple):
    max_error: float
    kl_divergence: float
    """The mean over positions, in nats."""
    top1_agreement: float

    def __str__(self) -> str:
        return f"largest error {self.max_error:.2g}, KL {self.kl_divergence:.2g}, top-1 {self.top1_agreement:.0%}"


def distance(logits: Array, truth: Array) -> Distance:
    agreement = float(np.mean(logits.argmax(axis=1) == truth.argmax(axis=1)))
    return Distance(largest_error(logits, truth), float(divergences(logits, truth).mean()), agreement)


def largest_error(logits: Array, truth: Array) -> float:
    """One row at a time, as a row can have 262,144 entries. It is NaN if any is."""
    return float(np.max([np.abs(ours - theirs).max() for ours, theirs in zip(logits, truth, strict=True)]))


def divergences(logits: Array, truth: Array) -> Array:
    """The KL divergence at each position."""
    return np.array(list(map(divergence, map(log_softmax, logits), map(log_softmax, truth))))


def divergence(ours: Array, theirs: Array) -> float:
    """Of one position's log-probabilities."""
    return max(0.0, float(np.exp(theirs) @ (theirs - ours)))


def log_softmax(row: Array) -> Array:
    shifted: Array = row.astype(F64) - row.max()
    return shifted - float(np.log(np.exp(shifted).sum()))
