"""Sparse attention: a small, cheap attention, the indexer, picks the keys that the real one sees."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from .base import Feature, Part
from .norm import Norm, layer_norm
from .tensor_spec import RotaryRows, TensorSpec, tensor


@dataclass(frozen=True)
class Indexer(Part):
    """DeepSeek's "lightning indexer". A key's score is the sum over heads of head_weights(x) * relu(q . k).

    Its queries come from the attention's query latent. All heads share one key, and rope turns their first channels.
    """

    heads: int
    head_dim: int
    picks: int
    """How many keys each query sees."""

    KEY_NORM: ClassVar[Norm] = layer_norm(1e-6)
    GROUP = "indexer"
    NEEDS_FEATURE = False
    POSITIVE = ("heads", "head_dim", "picks")

    def query_tensors(
        self, name: str, hidden_size: int, q_rank: int, rotary: RotaryRows | None = None
    ) -> Iterator[TensorSpec]:
        yield tensor(f"{name}.q", "weight", (self.heads * self.head_dim, q_rank), "linear", rotary=rotary)
        yield tensor(f"{name}.head_weights", "weight", (self.heads, hidden_size), "steering")

    def tensors(self, name: str, hidden_size: int, q_rank: int, rope_dims: int) -> Iterator[TensorSpec]:
        rotary = RotaryRows(self.head_dim, rope_dims)
        yield from self.query_tensors(name, hidden_size, q_rank, rotary)
        yield tensor(f"{name}.k", "weight", (self.head_dim, hidden_size), "linear", rotary=rotary)
        yield from self.KEY_NORM.tensors(f"{name}.k_norm", self.head_dim, rotary=rotary)


@dataclass(frozen=True)
class BlockIndexer(Part):
    """MiniMax's indexer, which picks whole blocks of keys for each kv head. A block's score is its best q . k.

    It has a query for each kv head and one key for all, with the attention's rope.
    """

    head_dim: int
    block: int
    """How many positions a block has."""
    picks: int
    """How many blocks each query sees."""
    local_blocks: int
    """So many of those are always the latest, its own included."""
    norm: Norm
    """On each query and on the key, before rope."""

    GROUP = "block_indexer"
    NEEDS_FEATURE = False
    POSITIVE = ("head_dim", "block", "picks")

    def tensors(self, name: str, hidden_size: int, kv_heads: int, rope_dims: int) -> Iterator[TensorSpec]:
        rotary = RotaryRows(self.head_dim, rope_dims)
        yield tensor(f"{name}.q", "weight", (kv_heads * self.head_dim, hidden_size), "linear", rotary=rotary)
        yield tensor(f"{name}.k", "weight", (self.head_dim, hidden_size), "linear", rotary=rotary)
        yield from self.norm.tensors(f"{name}.q_norm", self.head_dim, rotary=rotary)
        yield from self.norm.tensors(f"{name}.k_norm", self.head_dim, rotary=rotary)

    def faults(self) -> Iterator[str]:
        if not 0 <= self.local_blocks <= self.picks:
            yield f"{self.local_blocks} of the {self.picks} picked blocks are local"


@dataclass(frozen=True)
class PooledIndexer(Part):
    """Qwen 4's indexer, which picks whole blocks of keys. A block's score is the sum over heads of relu(q . k).

    k is the mean of the block's keys, with the rope of its first token. A query always sees its unfinished block.
    """

    heads: int
    head_dim: int
    block: int
    """How many tokens a block has."""
    budget: int
    """How many tokens of finished blocks each query sees."""
    norm: Norm
    """On each query and on k, before rope."""

    GROUP = "pooled_indexer"
    POSITIVE = ("heads", "head_dim", "block", "budget")
    FEATURES = (Feature("pooled-indexer", "an indexer that scores the mean of each block of keys"),)

    def tensors(self, name: str, hidden_size: int, kv_heads: int, rope_dims: int) -> Iterator[TensorSpec]:
        rotary = RotaryRows(self.head_dim, rope_dims)
        for part, heads in {"q": self.heads, "k": 1}.items():
            yield tensor(f"{name}.{part}", "weight", (heads * self.head_dim, hidden_size), "steering", rotary=rotary)
            yield from self.norm.tensors(f"{name}.{part}_norm", self.head_dim, rotary=rotary)

    def faults(self) -> Iterator[str]:
        if self.budget % self.block:
            yield f"a budget of {self.budget} keys is not whole blocks of {self.block}"
