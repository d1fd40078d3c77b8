"""What survives of quantised weights when they are sliced, reordered and joined."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..common.arithmetic import ceil_div
from .compose import Joined, concat, zeros
from .dtypes import F32
from .quantized import OnGrid, Parts, Quantized
from .reading import Readable, ancestry
from .tensor import Cast, Reshaped, Slice, Taken, Tensor, Transposed


def parts_of(tensor: Tensor) -> Parts | None:
    """The codes and scales of a quantised matrix, or of any view of such matrices that cuts between their groups.

    None if `tensor` is not quantised, has been computed with or cast, or mixes schemes. No value is read.
    """
    if isinstance(tensor, Quantized):
        return tensor.parts
    if isinstance(tensor, Slice):
        return _sliced(tensor)
    if isinstance(tensor, Taken):
        parts = parts_of(tensor.parent)
        return parts and _with_rows(parts, lambda part: part.take(tensor.order))
    if isinstance(tensor, Joined):
        pieces = [parts_of(part) for part in tensor.parts]
        return _joined(list(filter(None, pieces)), tensor.axis) if all(pieces) else None
    return None


def _with_rows(parts: Parts, pick: Callable[[Tensor], Tensor]) -> Parts:
    codes = parts.codes.reshape(parts.codes.rows, parts.codes.columns)
    picked_zeros = parts.zeros and pick(parts.zeros)
    return replace(parts, codes=pick(codes), scales=pick(parts.row_scales), zeros=picked_zeros, block_rows=1)


def _sliced(view: Slice) -> Parts | None:
    parent, top, left = view.parent, view.row, view.column
    if isinstance(parent, Joined) and not parent.axis:  # One expert of a stack owes nothing to the others' scales.
        for part, start in zip(parent.parts, parent.starts, strict=False):
            if start <= top and top + view.rows <= start + part.rows:
                return _sliced(Slice(part, top - start, left, view.shape))
    parts = parts_of(parent)
    if parts is None or (view.rows, view.columns) == (parent.rows, parent.columns):
        return parts
    parts = _with_rows(parts, lambda part: part[top : top + view.rows])
    right = left + view.columns
    if view.columns == parent.columns:
        return parts
    parts = replace(parts, input_factors=tuple(factors[left:right] for factors in parts.input_factors))
    if parts.scales.columns == 1:
        return replace(parts, codes=parts.codes[:, left:right], group=view.columns, order=None)
    if parts.order:
        return replace(parts, codes=parts.codes[:, left:right], order=parts.order[left:right])
    if left % parts.group:
        return None
    groups = slice(left // parts.group, ceil_div(right, parts.group))
    cut_zeros = parts.zeros and parts.zeros[:, groups]
    return replace(parts, codes=parts.codes[:, left:right], scales=parts.scales[:, groups], zeros=cut_zeros)


def _joined(pieces: Sequence[Parts], axis: int) -> Parts | None:
    def kind(parts: Parts) -> tuple[object, ...]:
        return parts.scheme, parts.codes.dtype, parts.bits, parts.group, parts.levels, parts.order, not parts.zeros

    first = pieces[0]
    if any(kind(each) != kind(first) for each in pieces):
        return None
    if axis and (first.order or any(each.codes.columns % first.group for each in pieces[:-1])):
        return None
    pieces = [_with_rows(each, lambda part: part) for each in pieces]
    factors = [factors for each in pieces for factors in each.input_factors]
    if factors and any(len(each.input_factors) != 1 if axis else not each.input_factors for each in pieces):
        return None
    return replace(
        pieces[0],
        codes=concat([each.codes for each in pieces], axis),
        scales=concat([each.scales for each in pieces], axis),
        zeros=first.zeros and concat([each.zeros for each in pieces if each.zeros], axis),
        global_scales=tuple(dict.fromkeys(scale for each in pieces for scale in each.global_scales)),
        input_scales=tuple(dict.fromkeys(scale for each in pieces for scale in each.input_scales)),
        input_factors=(concat(factors),) if axis and factors else tuple(dict.fromkeys(factors)),
    )


def quantized_under(tensors: Iterable[Readable]) -> Iterator[Quantized]:
    """The quantised weights that reading `tensors` multiplies out."""
    return (tensor for tensor in ancestry(tensors) if isinstance(tensor, Quantized))


def matrix_scales(matrix: Tensor) -> frozenset[bytes]:
    """The values of the scales that cover all rows of the quantised weights under `matrix`. It reads them.

    Fused matrices that have the same must go on having the same, so they are rounded again together.
    """
    scales: list[Tensor] = []
    for parts in (each.parts for each in quantized_under([matrix])):
        scales += [*parts.global_scales, *parts.input_factors, *([parts.scales] if parts.scales.size == 1 else [])]
    return frozenset(scale.numpy(F32).tobytes() for scale in scales)


def rounding_step(tensor: Tensor) -> Tensor | None:
    """For each element, the gap between its neighbours on the quantisation grid. Rounding moved it by at most half.

    `tensor` may be sliced, joined, transposed and reordered tensors on a grid. None if it holds no such tensor.
    """
    if isinstance(tensor, OnGrid):
        return tensor.steps()
    step = copy.copy(tensor)
    step.dtype = F32
    if isinstance(step, Joined):
        parts = [rounding_step(part) for part in step.parts]
        step.parts = [new or zeros(old.shape, F32) for new, old in zip(parts, step.parts, strict=True)]
        return step if any(parts) else None
    if isinstance(step, Slice | Reshaped | Taken | Transposed | Cast) and (parent := rounding_step(step.parent)):
        step.parent = parent
        return step
    return None


def is_view_of_quantized(tensor: Readable) -> bool:
    """Whether its values are all those of quantised weights, moved about but not computed with."""
    if isinstance(tensor, Slice | Reshaped | Taken | Transposed | Joined):
        return all(map(is_view_of_quantized, tensor.parents))
    return isinstance(tensor, Quantized)


def simplified(parts: Parts) -> Parts | None:
    """Joined parts, with each scale that their pieces repeat given once. It reads those scales.

    None if the pieces differ in a scale of which a matrix has only one. FP8 matrices with a scale each are still exact
    as one with a scale for each row, which needs none for its input.
    """
    global_scales, input_scales, factors = map(_once, (parts.global_scales, parts.input_scales, parts.input_factors))
    parts = replace(parts, global_scales=global_scales[:1], input_scales=input_scales[:1], input_factors=factors[:1])
    if parts.order is not None and is_in_order(parts):
        parts = replace(parts, order=None)
    if parts.scheme not in ("fp8", "fp8-static"):
        return parts if max(map(len, (global_scales, input_scales, factors))) < 2 else None
    whole_rows = replace(parts, group=parts.codes.columns)
    if parts.scheme == "fp8-static" and len(input_scales) == 1 and np.ptp(parts.scales.numpy(F32)) == 0:
        return replace(whole_rows, scales=parts.scales[:1, :1], block_rows=parts.codes.rows)
    if parts.scales.columns > 1 and np.ptp(parts.scales.numpy(F32), axis=1).any():
        return None
    return replace(whole_rows, scheme="fp8", scales=parts.row_scales[:, :1], block_rows=1, input_scales=())


def is_in_order(parts: Parts) -> bool:
    """Whether each column's group is that of its place. GPTQ stores an index even then."""
    columns = parts.codes.columns
    return parts.order is None or np.array_equal(parts.order.numpy(), np.arange(columns) // parts.group)


def _once(scales: Sequence[Tensor]) -> tuple[Tensor, ...]:
    if len(scales) < 2:
        return tuple(scales)
    return tuple({scale.numpy(F32).tobytes(): scale for scale in scales}.values())


def is_off_its_grid(tensor: Tensor) -> bool:
    """Whether it comes from codes, but was changed so that they no longer give its values."""
    return any(quantized_under([tensor])) and not is_view_of_quantized(tensor)
