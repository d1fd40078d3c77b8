"""Hyper-connections (mHC), as in DeepSeek V4: several residual streams side by side, which start as the embedding."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from .base import Part, not_positive
from .tensor_spec import TensorSpec, tensor

MOST_ROUNDS = 1000


@dataclass(frozen=True)
class Streams(Part):
    """Each sublayer computes three sets of logits from all streams, as scale * (weight @ rms_norm(streams)) + bias.

    The op reads the streams' sum under the weights sigmoid(first) + eps. Each stream gets 2 * sigmoid(second) times its
    result, and a mix of the old streams: the third set, as a matrix whose rows and columns are brought to sum to 1.
    The lm_head has only the first set.
    """

    count: int
    rounds: int
    """How often Sinkhorn's algorithm normalises that matrix."""
    eps: float
    norm_eps: float

    GROUP = "streams"
    NEEDS_FEATURE = False

    def tensors(self, name: str, hidden_size: int, only_reads: bool = False) -> Iterator[TensorSpec]:
        sets = (self.count,) if only_reads else (self.count, self.count, self.count**2)
        yield tensor(name, "weight", (sum(sets), self.count * hidden_size), "other", keeps_precision=True)
        yield tensor(name, "bias", (sum(sets),), "other", keeps_precision=True)
        yield tensor(f"{name}.scales", "weight", (len(sets),), "other", keeps_precision=True)

    def faults(self) -> Iterator[str]:
        yield from not_positive(stream_count=self.count, stream_epsilon=self.eps, norm_epsilon=self.norm_eps)
        if not 0 < self.rounds <= MOST_ROUNDS:
            yield f"the streams are mixed in {self.rounds} rounds"
