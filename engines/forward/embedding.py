"""The arithmetic of `Embedding`."""

from __future__ import annotations

from ...canonical.parts.embedding import Embedding
from ...tensors.dtypes import Array
from .layer_inputs import layer_inputs
from .weights import Weights


def run_embedding(
    embedding: Embedding, ids: list[int], positions: Array, weights: Weights
) -> tuple[Array, Array | None]:
    """What enters the first layer; and, if the model has them, the inputs of each layer as [tokens, layers, width]."""
    x = weights.rows("embed.weight", ids) * embedding.scale
    if embedding.projected_from:
        x = weights.linear("project_in", x)
    if embedding.learned_positions:
        x = x + weights.rows("positions.weight", positions.tolist())
    if embedding.norm:
        x = weights.norm("embed_norm", embedding.norm, x)
    return x, layer_inputs(embedding.layer_inputs, ids, x, weights) if embedding.layer_inputs else None
