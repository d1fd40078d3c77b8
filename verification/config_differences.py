"""The first half of step 3: an export's config against its source's."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..canonical.config import Config
from ..canonical.difference import compare
from ..canonical.parts.rope import Rope

_CLOSE = 1e-6
"""Formats hold numbers in fp32, or derive them."""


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


def _turn_alike(ours: Rope, theirs: Rope, context: int) -> bool:
    """Whether two spellings of rope give the same angles, on both sides of every length at which either changes."""
    switches = [getattr(rope.scaling, "original_context", 1) for rope in (ours, theirs)]
    lengths = [length for switch in (*switches, context) for length in (switch, switch + 1, 4 * switch)]
    return (
        ours.dims == theirs.dims
        and math.isclose(ours.magnitude, theirs.magnitude, rel_tol=_CLOSE)
        and all(np.allclose(ours.frequencies(n), theirs.frequencies(n), rtol=_CLOSE, atol=0) for n in lengths)
    )
