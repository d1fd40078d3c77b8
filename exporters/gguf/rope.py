"""Rope's keys, and the tables that stand for the scalings that have none."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from ...canonical.parts.rope import LinearScaling, Llama3Scaling, LongRopeScaling, Rope, YarnScaling, yarn_magnitude
from ...tensors.dtypes import F32
from .statement import Statement, require

ORIGINAL_CONTEXT = "rope.scaling.original_context_length"
MAGNITUDE = "rope.scaling.attn_factor"


@dataclass(frozen=True)
class Scalings:
    """What an architecture takes besides linear scaling and YaRN, which all do."""

    divisors: bool = False
    """A table with a divisor for each frequency, which is how Llama 3's scaling is stored."""
    longrope: bool = False
    betas: bool = False
    """YaRN's beta_fast and beta_slow."""
    betas_by_flag: bool = False
    """Whether a model with others is still written, for llama.cpp to be told them by its flags."""


def state_rope(rope: Rope, takes: Scalings, statement: Statement) -> None:
    keys, scaling = statement.keys, rope.scaling
    keys |= {"rope.freq_base": float(rope.theta), "rope.dimension_count": rope.dims}
    if isinstance(scaling, LinearScaling | YarnScaling):
        keys |= {"rope.scaling.type": scaling.kind, "rope.scaling.factor": float(scaling.factor)}
    if isinstance(scaling, YarnScaling):
        _state_yarn(rope, scaling, takes, statement)
    elif isinstance(scaling, Llama3Scaling) or _is_one_table(scaling):
        require(takes.divisors, "has no table of rope frequencies, which this model's scaling needs")
        divisors = replace(rope, scaling=None).frequencies() / rope.frequencies()
        statement.tables["rope_freqs.weight"] = divisors.astype(F32)
    elif isinstance(scaling, LongRopeScaling):
        require(takes.longrope, "has no longrope scaling")
        _state_longrope(scaling, statement)
    else:
        require(scaling is None or isinstance(scaling, LinearScaling), "has no such rope scaling")


def _is_one_table(scaling: object) -> bool:
    return isinstance(scaling, LongRopeScaling) and scaling.short == scaling.long and scaling.magnitude == 1


def _state_yarn(rope: Rope, scaling: YarnScaling, takes: Scalings, statement: Statement) -> None:
    keys = statement.keys
    require(scaling.factor >= 1, "has no YaRN factor below 1")
    keys[ORIGINAL_CONTEXT] = scaling.original_context
    if not math.isclose(ratio := scaling.magnitude / yarn_magnitude(scaling.factor), 1):
        keys[MAGNITUDE] = ratio  # llama.cpp multiplies it by YaRN's usual magnitude.
    is_usual = (scaling.beta_fast, scaling.beta_slow) == (32, 1)
    require(is_usual or takes.betas or takes.betas_by_flag, "has YaRN's beta_fast at 32 and beta_slow at 1")
    if takes.betas or not is_usual:
        keys["rope.scaling.yarn_beta_fast"] = float(scaling.beta_fast)
        keys["rope.scaling.yarn_beta_slow"] = float(scaling.beta_slow)
    if not (takes.betas or is_usual):
        statement.warn(
            "yarn-betas-by-flag",
            "llama.cpp does not read YaRN's ramp from a file of this architecture. It is exact only if it is "
            f"started with --yarn-beta-fast {scaling.beta_fast:g} --yarn-beta-slow {scaling.beta_slow:g}.",
        )
    if not scaling.truncate:
        wanted, computed = rope.frequencies(), replace(rope, scaling=replace(scaling, truncate=True)).frequencies()
        statement.warn(
            "yarn-truncated",
            "llama.cpp rounds the ends of YaRN's ramp to whole channels, and this model does not. That moves "
            f"rope's angles by up to {np.abs(computed - wanted).max():.2g} radians for each token of distance.",
        )


def _state_longrope(scaling: LongRopeScaling, statement: Statement) -> None:
    original, context = scaling.original_context, statement.keys["context_length"]
    assert isinstance(context, int)
    statement.keys |= {ORIGINAL_CONTEXT: original, MAGNITUDE: float(scaling.magnitude)}
    statement.tables["rope_factors_long.weight"] = np.array(scaling.long, F32)
    statement.tables["rope_factors_short.weight"] = np.array(scaling.short, F32)
    if context > original and scaling.short != scaling.long:
        statement.warn(
            "longrope-by-context",
            "llama.cpp picks longrope's factors by the context that it is started with, not by the length of the "
            f"text. It is exact with -c {original} or less; with more, only for texts of over {original:,} tokens.",
        )
