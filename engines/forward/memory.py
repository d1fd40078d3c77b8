"""What the forward pass holds, for those who must bound their memory."""

from __future__ import annotations

from ...canonical.config import Config

LIBRARY_BYTES = 48 << 20
"""BLAS's buffers, and what is imported later."""
THREAD_BYTES = 24 << 20
"""The blocks that a thread reads, and its attention scores."""
_ARRAYS = 6
"""An op holds at most so many arrays as wide as its widest matrix."""


def widest(config: Config) -> int:
    """The longest side of a layer's matrices. A table of experts has a row for each token, but is only looked up."""
    in_layers = (spec for layer, specs in config.tensor_groups if layer is not None for spec in specs)
    return max(max(spec.shape) for spec in in_layers if spec.role not in ("choices", "embedding"))


def activations(config: Config) -> int:
    """The most values that an op holds for each token."""
    return _ARRAYS * widest(config)
