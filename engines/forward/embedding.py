"""The arithmetic of a model's two ends: `Embedding` and `LmHead`."""

from __future__ import annotations

from ...canonical.config import Config
from ...common.errors import InputError
from ...tensors.arrays import join
from ...tensors.dtypes import Array
from .functions import soft_cap
from .layer_inputs import layer_inputs
from .streams import merge_streams
from .weights import Weights


def check_tokens(config: Config, ids: list[int], positions: Array) -> None:
    if not ids:
        raise InputError("There are no tokens to run. Give a prompt.")
    if outside := [token for token in ids if not 0 <= token < config.vocab_size]:
        raise InputError(
            f"Token {outside[0]} lies outside the model's vocabulary of {config.vocab_size:,}. "
            "Use the model's own tokenizer."
        )
    if config.embedding.learned_positions and positions[-1] >= config.context:
        raise InputError(f"The model has positions for {config.context:,} tokens and no more. Use a shorter text.")


def run_embedding(config: Config, ids: list[int], positions: Array, weights: Weights) -> tuple[Array, Array | None]:
    """What enters the first layer; and, if the model has them, the inputs of each layer as [tokens, layers, width]."""
    embedding = config.embedding
    x = weights.rows("embed.weight", ids) * embedding.scale
    if embedding.projected_from:
        x = weights.linear("project_in", x)
    if embedding.learned_positions:
        x = x + weights.rows("positions.weight", positions.tolist())
    if embedding.norm:
        x = weights.norm("embed_norm", embedding.norm, x)
    inputs = layer_inputs(embedding.layer_inputs, ids, x, weights) if embedding.layer_inputs else None
    if config.head.streams:
        x = join([x] * config.head.streams.count, axis=-1)
    return x, inputs


def head_input(config: Config, x: Array, weights: Weights) -> Array:
    """What the lm_head multiplies, given what leaves the last layer."""
    if config.head.streams:
        x = merge_streams(config.head.streams, "final_streams", x, weights)
    if config.final_norm:
        x = weights.norm("final_norm", config.final_norm, x)
    if config.embedding.projected_from:
        x = weights.linear("project_out", x)
    return x


def run_head(config: Config, x: Array, weights: Weights) -> Array:
    """The logits of what leaves the last layer."""
    matrix = "embed.weight" if config.head.tied else "head.weight"
    logits = weights.product(matrix, head_input(config, x, weights))
    if config.head.bias:
        logits += weights.whole("head.bias")
    logits *= config.head.scale
    if config.head.soft_cap:
        for row in logits:  # In place, as a large vocabulary's logits take 64 MB.
            row[...] = soft_cap(row, config.head.soft_cap)
    return logits
