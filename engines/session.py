"""What every way of running a model offers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


class Session(Protocol):
    """One sequence in progress. It keeps its own kv cache."""

    context: int
    """The most tokens that it can hold."""

    def feed(self, ids: Sequence[int], all_logits: bool = False) -> Floats:
        """Append tokens, and return the logits after the last as [1, vocabulary], or after each as [len(ids), ...]."""

    def reset(self) -> None:
        """Forget every token."""
