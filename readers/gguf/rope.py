"""Rope from a file's keys, and from the tables that stand for the scalings that have none."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...canonical.parts.rope import (
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    Rope,
    RopeScaling,
    YarnScaling,
    longrope_magnitude,
    yarn_magnitude,
)
from ...common.errors import UnsupportedError, damaged
from ...common.fields import count, number, text
from ...tensors.dtypes import F64, Array
from .file import ModelFile

_FP32_SUMS = 5e-6
"""llama.cpp's converter computes Llama 3's table in fp32."""


def read_rope(file: ModelFile, head_dim: int, has_betas: bool = False, share: float = 1) -> Rope:
    """With a `share`, only that much of the stated channels turn, and a table may go on past them."""
    keys = file.keys
    dims = int(share * keys.get("rope.dimension_count", count, head_dim))
    rope = Rope(keys.get("rope.freq_base", number, 1e4), dims)
    for fault in rope.all_faults():
        raise damaged(file.origin, fault)
    by_keys, by_tables = _scaling_of_keys(file, has_betas), _scaling_of_tables(file, rope, share < 1)
    if by_keys and by_tables:
        raise UnsupportedError(f"{file.origin} scales rope both by its keys and by a table, which no family does.")
    rope = replace(rope, scaling=by_keys or by_tables)
    magnitude = _magnitude(file)
    if not math.isclose(magnitude, 1) and not isinstance(rope.scaling, YarnScaling | LongRopeScaling):
        raise UnsupportedError(f"{file.origin} multiplies plain rope by {magnitude:g}, which no family does.")
    return rope


def original_context(file: ModelFile) -> int:
    return file.keys.get("rope.scaling.original_context_length", count, None) or file.keys.get("context_length", count)


def _magnitude(file: ModelFile) -> float:
    return file.keys.get("rope.scaling.attn_factor", number, 1.0)


def _scaling_of_keys(file: ModelFile, has_betas: bool) -> RopeScaling | None:
    keys = file.keys
    kind = keys.get("rope.scaling.type", text, "linear")
    older_factor = file.switch("rope.scale_linear")
    factor = file.switch("rope.scaling.factor") or older_factor or 1.0
    if kind == "yarn":
        scaling = YarnScaling(factor, original_context(file), yarn_magnitude(factor) * _magnitude(file))
        if not has_betas:
            return scaling
        fast, slow = file.switch("rope.scaling.yarn_beta_fast"), file.switch("rope.scaling.yarn_beta_slow")
        return replace(scaling, beta_fast=fast or 32.0, beta_slow=slow or 1.0)
    if kind not in ("none", "linear", "longrope"):
        raise UnsupportedError(f"{file.origin} has the rope scaling {kind!r:.40}, which weightcast does not know.")
    return LinearScaling(factor) if kind != "none" and factor != 1 else None


def _scaling_of_tables(file: ModelFile, rope: Rope, may_be_longer: bool) -> RopeScaling | None:
    tables = [file.take_table(f"{name}.weight") for name in ("rope_freqs", "rope_factors_short", "rope_factors_long")]
    if may_be_longer:
        tables = [None if table is None else table[: rope.dims // 2] for table in tables]
    if any(table is not None and 2 * len(table) != rope.dims for table in tables):
        raise damaged(file.origin, f"its table of rope frequencies does not have {rope.dims // 2} entries")
    divisors, short, long = tables
    context = file.keys.get("context_length", count)
    if divisors is not None:
        factors = _decimals(divisors)
        return _llama3(divisors.astype(F64), rope) or LongRopeScaling(factors, factors, context, 1.0)
    if short is None and long is None:
        return None
    if short is None or long is None:
        raise damaged(file.origin, "it has only one of longrope's two tables")
    original, magnitude = original_context(file), _magnitude(file)
    usual = longrope_magnitude(context / original, max(original, 2))
    magnitude = usual if math.isclose(magnitude, usual, rel_tol=1e-7) else magnitude
    return LongRopeScaling(_decimals(short), _decimals(long), original, magnitude)


def _decimals(table: Array) -> tuple[float, ...]:
    return tuple(float(str(value)) for value in table)


def _llama3(divisors: Array, rope: Rope) -> Llama3Scaling | None:
    """The parameters that give this table, if any do."""
    with np.errstate(all="ignore"):
        plain = rope.frequencies()
        for scaling in _llama3_candidates(divisors, plain):
            if np.allclose(plain / replace(rope, scaling=scaling).frequencies(), divisors, rtol=_FP32_SUMS, atol=0):
                return scaling
    return None


def _llama3_candidates(divisors: Array, plain: Array) -> Iterator[Llama3Scaling]:
    """A table shows only the original context over the low and the high factor, so the low one is taken as 1."""
    factor = float(f"{divisors.max():.6g}")
    yield Llama3Scaling(factor, 8192)
    yield Llama3Scaling(factor, 8192, 1.0, 1.0)  # Llama 4 Scout's sharp step.
    between = (divisors > 1) & (divisors < divisors.max())
    kept = (1 / divisors[between] - 1 / factor) / (1 - 1 / factor)
    turns = plain[between] / (2 * math.pi)  # For each token. kept = (context * turns - 1) / (high - 1)
    guesses = [((1 + 3 * kept[0]) / turns[0], 4.0)] if len(kept) else []
    if len(kept) > 1:
        slope = (kept[0] - kept[-1]) / (turns[0] - turns[-1])
        inverse_span = slope * turns[0] - kept[0]
        guesses.append((slope / inverse_span, 1 + 1 / inverse_span))
    for context, high in guesses:
        if 1 <= context < 2**32 and 1 < high < 2**32:
            yield Llama3Scaling(factor, round(context), 1.0, round(float(high), 3))
    yield from (Llama3Scaling(factor, 2**power, 1.0, high) for high in (4.0, 1.0) for power in range(4, 24))
