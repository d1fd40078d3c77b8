"""The first half of step 3: an export's config against its source's, and the limits that excuse a difference."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..canonical.config import Config
from ..canonical.difference import compare
from ..canonical.model import Model
from ..canonical.parts.attention import Attention
from ..canonical.parts.mlp import Mlp
from ..canonical.parts.rope import Rope
from ..readers.opennmt.options import TABLE_ROWS

_ONLY_GELU = {"trtllm": ("gelu-erf", "gelu-tanh"), "opennmt": ("gelu-tanh", "gelu-erf")}
"""The form that a target lacks, and the one that it computes instead."""
_WITHOUT_WINDOW = ("trtllm", "opennmt")
_CLOSE = 1e-6
"""Formats hold numbers in fp32, or derive them."""


def within_limits(source: Model, stored: Config, target: str) -> tuple[Model, list[str]]:
    """The nearest to `source` that the target can compute, and each way in which that falls short."""
    config, tensors, limits = source.config, dict(source.tensors), []
    lacking, instead = _ONLY_GELU.get(target, (None, None))
    if lacking and config.layers[0].mlp.activation == lacking and stored.layers[0].mlp.activation == instead:
        config = config.map(Mlp, lambda mlp: replace(mlp, activation=stored.layers[0].mlp.activation))
        limits.append(f"{target} computes {instead} in place of {lacking}.")
    window = _narrowest_window(config)
    if window and not _narrowest_window(stored):
        if target in _WITHOUT_WINDOW:
            config = config.map_attention(lambda attention: replace(attention, window=None))
            limits.append(f"The sliding window is not stored, so the export is exact for {window:,} tokens only.")
        elif stored.context == window and not config.embedding.learned_positions:
            config = replace(config, context=window)
            limits.append(f"The context is cut to the sliding window of {window:,} tokens.")
    if target == "opennmt" and config.embedding.learned_positions and config.context > TABLE_ROWS:
        config, tensors["positions.weight"] = (
            replace(config, context=TABLE_ROWS),
            source["positions.weight"][:TABLE_ROWS],
        )
        limits.append(f"OpenNMT-py has positions for {TABLE_ROWS:,} tokens only.")
    if target == "trtllm" and config.layers[0].attention.qk_norm and config.wiring.norm.eps != 1e-5:
        limits.append("TensorRT-LLM's norms on q and k use an epsilon of 1e-05, which the logits here leave out.")
    return (replace(source, config=config, tensors=tensors) if config != source.config else source), limits


def differences(stored: Config, expected: Config) -> list[str]:
    """One sentence for each feature that differs, however many layers it differs in."""
    found = {path: f"{path} is {got}, but the source's is {wanted}" for path, got, wanted in _outer(stored, expected)}
    layers = zip(stored.in_effect().layers, expected.in_effect().layers, strict=False)
    for index, (layer, original) in enumerate(layers):
        ours, theirs = layer.find(Rope), original.find(Rope)
        if ours and theirs and _turn_alike(ours, theirs, expected.context):
            layer, original = (each.map(Rope, lambda rope: Rope(1.0, rope.dims)) for each in (layer, original))
        for path, got, wanted in _compare(layer, original, "layer"):
            found.setdefault(path, f"{path} of layer {index} is {got}, but the source's is {wanted}")
    return list(found.values())


def _outer(stored: Config, expected: Config) -> Iterator[tuple[str, Any, Any]]:
    yield from _compare(len(stored.layers), len(expected.layers), "the layer count")
    for name in ("hidden_size", "context", "embedding", "final_norm", "head"):
        yield from _compare(getattr(stored, name), getattr(expected, name), name)


def _compare(ours: Any, theirs: Any, path: str) -> Iterator[tuple[str, str, str]]:
    for found in compare(ours, theirs, _CLOSE, path):
        yield found.path, f"{found.ours!s:.150}", f"{found.theirs!s:.150}"


def _narrowest_window(config: Config) -> int | None:
    windows = (attention.in_effect(config.context).window for attention in config.find_all(Attention))
    return min(filter(None, windows), default=None)


def _turn_alike(ours: Rope, theirs: Rope, context: int) -> bool:
    """Whether two spellings of rope give the same angles, on both sides of every length at which either changes."""
    switches = [getattr(rope.scaling, "original_context", 1) for rope in (ours, theirs)]
    lengths = [length for switch in (*switches, context) for length in (switch, switch + 1, 4 * switch)]
    return (
        ours.dims == theirs.dims
        and math.isclose(ours.magnitude, theirs.magnitude, rel_tol=_CLOSE)
        and all(np.allclose(ours.frequencies(n), theirs.frequencies(n), rtol=_CLOSE, atol=0) for n in lengths)
    )
