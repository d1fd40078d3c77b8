"""Known ways in which a target computes something else than the source. Here are those that targets share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from ..canonical.config import Config
from ..canonical.model import DecoderModel
from ..canonical.parts.attention import Attention
from ..canonical.parts.mlp import Activation, Mlp


class Nearest(NamedTuple):
    model: DecoderModel
    """The nearest to the source that the target can compute."""
    note: str
    """How that falls short, as a sentence for the report."""


Shortfall = Callable[[DecoderModel, Config], Nearest | None]
"""Given the source and the export's config. None if the source is not affected."""


def apply_shortfalls(
    shortfalls: Iterable[Shortfall], source: DecoderModel, stored: Config
) -> tuple[DecoderModel, tuple[str, ...]]:
    """The nearest to `source` that the target can compute, and a note on each way in which that falls short."""
    model, notes = source, []
    for shortfall in shortfalls:
        if nearest := shortfall(model, stored):
            model = nearest.model
            notes.append(nearest.note)
    return model, tuple(notes)


def other_activation(target: str, lacking: Activation, instead: Activation) -> Shortfall:
    def swap(mlp: Mlp) -> Mlp:
        return replace(mlp, activation=instead) if mlp.activation == lacking else mlp

    def shortfall(source: DecoderModel, stored: Config) -> Nearest | None:
        if lacking not in _activations(source.config) or instead not in _activations(stored):
            return None
        model = replace(source, config=source.config.map(Mlp, swap))
        return Nearest(model, f"{target} computes {instead} in place of {lacking}.")

    return shortfall


def window_not_stored(source: DecoderModel, stored: Config) -> Nearest | None:
    window = _lost_window(source.config, stored)
    if not window:
        return None
    config = source.config.map_attention(lambda attention: replace(attention, window=None))
    note = f"The sliding window is not stored, so the export is exact for {window:,} tokens only."
    return Nearest(replace(source, config=config), note)


def context_cut_to_window(source: DecoderModel, stored: Config) -> Nearest | None:
    window = _lost_window(source.config, stored)
    if window != stored.context or source.config.embedding.learned_positions:
        return None
    config = replace(source.config, context=stored.context)
    return Nearest(replace(source, config=config), f"The context is cut to the sliding window of {window:,} tokens.")


def _activations(config: Config) -> set[Activation]:
    return {mlp.activation for mlp in config.find_all(Mlp)}


def _lost_window(source: Config, stored: Config) -> int | None:
    """The source's narrowest sliding window, if the export has none."""
    return None if _narrowest_window(stored) else _narrowest_window(source)


def _narrowest_window(config: Config) -> int | None:
    windows = (attention.in_effect(config.context).window for attention in config.find_all(Attention))
    return min(filter(None, windows), default=None)
