"""What makes an embedding model or a reranker of a decoder."""

from __future__ import annotations

from dataclasses import dataclass

from ..tensors.tensor import Tensor


@dataclass(frozen=True)
class Pooling:
    """The hidden states after the final norm become one vector for the text. The lm_head has no part in that."""

    tokens: str
    """Which states are taken: the "mean" of all, the "first" or the "last"."""
    is_normalised: bool = True
    """Whether an embedding is scaled to a length of 1."""
    classifier: Tensor | None = None
    """[labels, hidden size], which turns the vector into a score for each label."""
    labels: tuple[str, ...] = ()
    pair_template: str | None = None
    """A reranker's prompt, with {query} and {document}."""

    @property
    def task(self) -> str:
        """For messages."""
        return "an embedding model" if self.classifier is None else "a reranker or a classifier"
