"""Hyper-connections: several residual streams side by side, which start as the embedding."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from .base import Feature, Part
from .norm import Norm
from .tensor_spec import TensorSpec, tensor

MOST_ROUNDS = 1000


@dataclass(frozen=True)
class Streams(Part):
    """DeepSeek V4's mHC.

    Each sublayer computes three sets of logits from all streams, as scale * (weight @ rms_norm(streams)) + bias.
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
    POSITIVE = ("count", "eps", "norm_eps")

    def tensors(self, name: str, hidden_size: int, only_reads: bool = False) -> Iterator[TensorSpec]:
        sets = (self.count,) if only_reads else (self.count, self.count, self.count**2)
        yield tensor(name, "weight", (sum(sets), self.count * hidden_size), "other", keeps_precision=True)
        yield tensor(name, "bias", (sum(sets),), "other", keeps_precision=True)
        yield tensor(f"{name}.scales", "weight", (len(sets),), "other", keeps_precision=True)

    def faults(self) -> Iterator[str]:
        if not 0 < self.rounds <= MOST_ROUNDS:
            yield f"the streams are mixed in {self.rounds} rounds"


@dataclass(frozen=True)
class GatedStreams(Part):
    """Qwen 4's, which never mix. With n = norm(streams):

    The op, or the lm_head, reads the streams' mean of n * sigmoid(up(silu(down(n) / count))).
    Each stream gets 2 * sigmoid(inject(n) / count) times the op's result.
    """

    count: int
    rank: int
    norm: Norm
    """On each stream alone, with a gain for each."""

    GROUP = "gated_streams"
    POSITIVE = ("count", "rank")
    FEATURES = (Feature("gated-streams", "residual streams with a gate on each channel"),)

    def tensors(self, name: str, hidden_size: int, only_reads: bool = False) -> Iterator[TensorSpec]:
        width = self.count * hidden_size
        yield from self.norm.tensors(f"{name}.norm", width)
        yield tensor(f"{name}.down", "weight", (self.rank, width), "mixing")
        if not only_reads:
            yield tensor(f"{name}.inject", "weight", (self.count, width), "steering")
        yield tensor(f"{name}.up", "weight", (width, self.rank), "mixing")
