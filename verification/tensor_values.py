"""The second half of step 3: every stored value against the source's, by the rule of its rounding."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from concurrent.futures import Executor
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..canonical.model import Model
from ..common.errors import InputError
from ..quantization.checksum import rows_checksum
from ..quantization.packing.ggml import Decoded
from ..quantization.quantized_tensor import quantized_under, read_rows
from ..quantization.row_errors import power_of_two_below
from ..quantization.steps import rounding_step
from ..tensors import kernels
from ..tensors.dtypes import F32, Array, DType
from ..tensors.reading import Request, ancestry
from ..tensors.scratch import scratch
from ..tensors.tensor import Tensor
from .export import Export
from .methods import gptq_key, rule_for, stated_method
from .rounding_rules import NEAREST, Judge, Rule, WrongRow

_FOLDING_SLACK = 2.0**-21
"""A few fp32 operations, in another order than ours."""
_MOST_VALUES = 2 << 20
"""In a block. Each thread holds several in fp32."""
_METHOD_HINT = " If GPTQ or AutoRound made it, add --rounding gptq; if a search at 8 bits did, --rounding search."


class Comparison(NamedTuple):
    changed: bool
    """Whether the export rounds any value."""
    fault: str | None = None
    rule: Rule | None = None
    """What a quantised tensor was held to."""
    unknown_type: str | None = None
    """A block type whose grid is not known, so that its values were not compared."""
    checksum: int | None = None
    """Of the values that GPTQ chose."""


def compare_tensors(
    export: Export, stored: Model, expected: Model, folded: Collection[str], pool: Executor
) -> list[Comparison]:
    """`stored` has some or all of the export's tensors."""

    def compare(name: str) -> Comparison:
        return _compare(export, name, stored[name], expected[name], name in folded)

    largest_first = sorted(stored.tensors, key=lambda name: -stored[name].size)  # So that all threads end together.
    found = dict(zip(largest_first, pool.map(compare, largest_first), strict=True))
    return [found[name] for name in stored.tensors]


def how_close(compared: Collection[Comparison]) -> str:
    """For the summary of a comparison that found no fault."""
    methods = dict.fromkeys(each.rule.name for each in compared if each.rule and each.rule is not NEAREST)
    if methods:
        return f"within what {' or '.join(methods)} explains"
    return "within their rounding step" if any(each.changed for each in compared) else "exactly"


def _compare(export: Export, name: str, stored: Tensor, expected: Tensor, is_folded: bool) -> Comparison:
    if unknown := next((each.name for each in ancestry([stored]) if isinstance(each, Decoded)), None):
        return Comparison(True, unknown_type=unknown)
    try:
        if rounding_step(stored) is None:
            changed = is_folded or not _holds(stored.dtype, expected.dtype)
            return Comparison(changed, _float_fault(name, stored, expected, is_folded))
        coarsest = min((each.grid for each in quantized_under([stored])), key=lambda grid: grid.codes.bits)
        rule = rule_for(export, name, coarsest)
        found = _compare_quantized(name, stored, expected, rule, has_checksum=gptq_key(export, name) is not None)
    except _UnreadableError as error:
        return Comparison(True, str(error))
    if found.fault and stated_method(export) is None:
        return found._replace(fault=found.fault + _METHOD_HINT)
    return found


class _UnreadableError(Exception):
    """The export cannot be read, which is its fault. The same in the source is bad input."""


def values_in_a_block(tensor: Tensor) -> int:
    return min(tensor.block_bytes // 2, _MOST_VALUES)


def _stored_blocks(stored: Tensor, expected: Tensor, dtype: DType) -> Iterator[tuple[int, Array]]:
    size = max(map(values_in_a_block, (stored, expected)))
    try:
        yield from stored.blocks(dtype, size * dtype.itemsize)
    except InputError as error:
        raise _UnreadableError(str(error)) from None


def _float_fault(name: str, stored: Tensor, expected: Tensor, is_folded: bool) -> str | None:
    for top, block in _stored_blocks(stored, expected, stored.dtype):
        if _is_nearest(block, expected, top):
            continue
        ours, theirs = block.astype(F32), read_rows(expected, range(top, top + len(block)))
        allowed = _allowance(theirs, stored.dtype, is_folded)
        wrong = np.abs(ours - theirs) > allowed
        if wrong.any():
            at = row, column = divmod(int(wrong.argmax()), stored.columns)
            return _wrong_value(name, stored, (top + row, column), (ours[at], theirs[at], allowed[at]), NEAREST)
    return None


def _compare_quantized(name: str, stored: Tensor, expected: Tensor, rule: Rule, has_checksum: bool) -> Comparison:
    judge, checksum = Judge(stored, expected, rule), 0
    for top, ours in _stored_blocks(stored, expected, F32):
        with scratch(ours.shape, F32) as theirs:
            expected.read_into(theirs, top)
            found = judge.fault_in(ours, theirs, top)
            if isinstance(found, WrongRow):
                row = top + found.row
                return Comparison(True, _too_far(stored, row, f"row {row} of {name}", found.times_nearest, rule))
            if found:
                at = row, column = found.row, found.column
                values = ours[at], theirs[at], found.allowed
                return Comparison(True, _wrong_value(name, stored, (top + row, column), values, rule))
        if has_checksum:
            checksum += rows_checksum(ours)
    if times_nearest := judge.too_far():
        return Comparison(True, _too_far(stored, 0, name, times_nearest, rule))
    return Comparison(True, rule=rule, checksum=checksum if has_checksum else None)


def _wrong_value(name: str, stored: Tensor, at: tuple[int, int], values: tuple[float, float, float], rule: Rule) -> str:
    ours, theirs, allowed = values
    return (
        f"{_label_at(stored, *at)} is wrong: {name}{list(at[: len(stored.shape)])} is {ours:.7g}, but the source "
        f"gives {theirs:.7g}, and {rule.name} explains a difference of {allowed:.2g} at most."
    )


def _too_far(stored: Tensor, row: int, what: str, times_nearest: float, rule: Rule) -> str:
    return (
        f"{_label_at(stored, row, 0)} is wrong: {what} lies {times_nearest:.2g} times as far from the source as "
        f"nearest rounding would leave it, which is more than {rule.name} explains."
    )


def _holds(stored: DType, source: DType) -> bool:
    return stored == source or stored.itemsize > source.itemsize


def _is_nearest(block: Array, expected: Tensor, row: int) -> bool:
    """The usual case, decided at the speed of memory: the bits are those of the source, rounded to nearest."""
    with scratch(block.shape, block.dtype) as rounded:
        try:
            expected.read_into(rounded, row)
        except InputError:  # It overflows this dtype. If the source is damaged, the next read says so.
            return False
        return np.array_equal(kernels.bits(block), kernels.bits(rounded))


def _allowance(values: Array, dtype: DType, is_folded: bool) -> Array:
    """Half a step of the dtype, or a whole one after a fold, which may round twice."""
    info, size = ml_dtypes.finfo(dtype), np.abs(values)
    powers = power_of_two_below(np.maximum(size, float(info.smallest_normal)))
    allowed: Array = powers * (float(info.eps) * (1.0 if is_folded else 0.5))
    if is_folded:
        allowed += size * _FOLDING_SLACK
    return allowed


def _label_at(tensor: Tensor, row: int, column: int) -> str:
    """Follow one element down to the file, and so to the rank, that holds it."""
    request = Request(tensor, row, column, np.empty((1, 1), tensor.dtype))
    while onward := list(request.tensor.route(*request[1:]) or ()):
        request = onward[0]
    return request.tensor.label
