"""Hashed n-gram embeddings, as in Qwen 4: rows of a vast table, picked by the latest few tokens."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from .base import Feature, Op
from .norm import Norm
from .tensor_spec import DIGITS, TensorSpec, tensor


@dataclass(frozen=True)
class NgramEmbedding(Op):
    """It reads all the residual streams as they are, and adds to each.

    hash = the xor of multipliers[i] * (the id of i tokens back), over the latest 2, 3, ... `longest` tokens
    e = table[offsets + hash % sizes], for all heads end to end
    match = key_norm(key(e)) . query_norm(stream) / sqrt(hidden_size)
    v = sigmoid(sign(match) * sqrt(|match|)) * value(e)
    result = v + silu(conv(conv_norm(v))), whose taps lie `longest` tokens apart
    """

    longest: int
    """How many tokens the longest n-gram has."""
    heads_per_length: int
    width: int
    """That of `e`."""
    rows: int
    smallest_head: int
    """The rows of the first head, from which a config.json derives those of the others."""
    boundary: int
    """The token that ends a document. It stands in for all tokens before it."""
    conv_width: int
    streams: int
    norm: Norm
    """On each stream alone, with a gain for each."""
    shards: int = 1
    """How many tensors a Hugging Face folder cuts the table into."""

    NAME = "ngrams"
    GROUP = "ngrams"
    MIXES_TOKENS = True
    READS_ALL_STREAMS = True
    FREE_FIELDS = ("shards",)
    POSITIVE = ("heads", "width", "conv_width")
    FEATURES = (Feature("ngram-embedding", "embeddings of hashed n-grams"),)

    @property
    def heads(self) -> int:
        return (self.longest - 1) * self.heads_per_length

    @property
    def takes_input_norm(self) -> bool:
        return False

    def state_values(self, hidden_size: int) -> int:
        """What a sequence in progress keeps: the convolution's earlier inputs."""
        return (self.conv_width - 1) * self.longest * self.streams * hidden_size

    def tensors(self, name: str, hidden_size: int) -> Iterator[TensorSpec]:
        for numbers, count in {"multipliers": self.longest, "offsets": self.heads, "sizes": self.heads}.items():
            yield tensor(f"{name}.{numbers}", "weight", (count, DIGITS), "choices", keeps_precision=True)
        yield tensor(f"{name}.table", "weight", (self.rows, self.width // self.heads), "embedding", heads=self.shards)
        all_streams = self.streams * hidden_size
        yield tensor(f"{name}.key", "weight", (all_streams, self.width), "mixing")
        yield tensor(f"{name}.value", "weight", (hidden_size, self.width), "mixing")
        for normed in ("key", "query", "conv"):
            yield from self.norm.tensors(f"{name}.{normed}_norm", all_streams)
        yield tensor(f"{name}.conv", "weight", (all_streams, self.conv_width), "other")

    def faults(self) -> Iterator[str]:
        if self.width % self.heads:
            yield f"{self.heads} heads cannot share n-gram embeddings of {self.width} evenly"
        if not 0 < self.shards <= self.rows:
            yield f"a table of {self.rows} n-grams has {self.shards} shards"
