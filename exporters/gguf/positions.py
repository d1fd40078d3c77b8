"""Which layers have a sliding window, and which have what rope."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from ...canonical.config import Config
from ...canonical.parts.attention import Attention
from .rope import Scalings, state_rope
from .statement import Misfit, Statement, only, require

_NEVER = 1
"""The period at which no layer is local."""


@dataclass(frozen=True)
class Positions:
    """A rule. All layers but the last of each period are *local*: they have the window."""

    period: int | None = None
    """The one that llama.cpp assumes. None for an architecture that has no window."""
    always_local: bool = False
    """Whether it has local layers even if the file names no window."""
    local_rope: Literal["same", "unscaled", "own"] = "same"
    """Its own has another base, and no scaling."""
    has_rope: Callable[[int, bool], bool] | None = None
    """Given a layer's index and whether it is local. By default all layers have rope, or none."""
    scalings: Scalings = field(default_factory=Scalings)

    def __call__(self, config: Config, statement: Statement) -> None:
        found = {index: layer.find(Attention) for index, layer in enumerate(config.layers)}
        attentions = {index: each.in_effect(config.context) for index, each in found.items() if each}
        if self.period is None:
            _end_context_at_window(attentions, config.context, statement)
            attentions = {index: replace(each, window=None) for index, each in attentions.items()}
        periods = [] if self.always_local else [_NEVER]
        if self.period is not None:
            periods += [self.period, *range(2, len(config.layers) + 1)]
        misfits = {}
        for period in periods:
            try:
                return self._state(period, attentions, config, statement)
            except Misfit as misfit:
                misfits[period] = misfit
        raise misfits[self.period or _NEVER]

    def _state(self, period: int, attentions: dict[int, Attention], config: Config, statement: Statement) -> None:
        is_local = {index: (index + 1) % period != 0 for index in attentions}
        local = [each for index, each in attentions.items() if is_local[index]]
        others = [each for index, each in attentions.items() if not is_local[index]]
        is_mixed = period != _NEVER or self.always_local
        require(not is_mixed or (local and others), "needs layers both with and without the sliding window")
        windows = {each.window for each in local}
        is_regular = len(windows) < 2 and not any(each.window for each in others)
        require(is_regular, "has its sliding window in all layers but every n-th")
        turning = {index: each.rope is not None for index, each in attentions.items()}
        if self.has_rope:
            is_right = all(turns == self.has_rope(index, is_local[index]) for index, turns in turning.items())
            require(is_right, "has its rope in other layers")
        else:
            only(turning.values(), "rope")
        local_rope, rope = (only((each.rope for each in group if each.rope), "rope") for group in (local, others))
        rope = rope or local_rope
        if rope and local_rope:
            theta = local_rope.theta if self.local_rope == "own" else rope.theta
            scaling = rope.scaling if self.local_rope == "same" else None
            require(local_rope == replace(rope, theta=theta, scaling=scaling), "has another rope in its local layers")
        if rope:
            state_rope(rope, self.scalings, statement)
        if is_mixed:
            statement.keys["attention.sliding_window"] = next(iter(windows), None) or config.context
            if period != self.period:
                statement.keys["attention.sliding_window_pattern"] = period
            if local_rope and self.local_rope == "own":
                statement.keys["rope.freq_base_swa"] = float(local_rope.theta)


def _end_context_at_window(attentions: dict[int, Attention], context: int, statement: Statement) -> None:
    """llama.cpp applies no window here, and takes the file's context by default. The other keys are for readers."""
    windows = {each.window or 0 for each in attentions.values()}
    if len(windows) == 1:
        statement.keys["attention.sliding_window"] = max(windows)
    if narrowest := min(windows - {0}, default=None):
        statement.keys["context_length"] = narrowest
        if len(windows) == 1:
            statement.keys["windowed_context_length"] = context
        statement.warn(
            "window-not-stored",
            f"llama.cpp has no sliding window for this architecture, so the file's context ends at the window, "
            f"after {narrowest:,} tokens. --drop sliding-window gives all {context:,}, at a cost in accuracy.",
        )
