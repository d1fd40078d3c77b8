"""What survives of quantised weights when they are sliced, reordered and joined. No value is read."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ..common.arithmetic import ceil_div
from ..tensors.compose import Joined, concat
from ..tensors.reading import Readable, ancestry
from ..tensors.shortening import shortened
from ..tensors.tensor import Reshaped, Slice, Taken, Tensor, Transposed
from .grid import Grid
from .packing.ggml import Decoded
from .quantized_tensor import QuantizedTensor, quantized_under


def as_quantized(tensor: Tensor) -> QuantizedTensor | None:
    """The codes and scales of a quantised matrix, or of any view of such matrices that cuts between their groups.

    None if `tensor` is not quantised, has been computed with or cast, or mixes schemes.
    """
    if isinstance(tensor, QuantizedTensor):
        return tensor
    if isinstance(tensor, Slice):
        return _sliced(tensor)
    if isinstance(tensor, Transposed):
        inner = shortened(tensor)
        return None if isinstance(inner, Transposed) else as_quantized(inner)
    if isinstance(tensor, Taken):
        parent = as_quantized(tensor.parent)
        return parent and _with_rows(parent, lambda part: part.take(tensor.order))
    if isinstance(tensor, Joined):
        pieces = [as_quantized(part) for part in tensor.parts]
        return _joined(list(filter(None, pieces)), tensor.axis) if all(pieces) else None
    return None


def is_view_of_quantized(tensor: Readable) -> bool:
    """Whether its values are all those of quantised weights, moved about but not computed with."""
    if isinstance(tensor, Slice | Reshaped | Taken | Transposed | Joined):
        return all(map(is_view_of_quantized, tensor.parents))
    return isinstance(tensor, QuantizedTensor)


def is_off_its_grid(tensor: Tensor) -> bool:
    """Whether it comes from codes, but was changed so that they no longer give its values."""
    return any(quantized_under([tensor])) and not is_view_of_quantized(tensor)


def comes_from_codes(tensors: Iterable[Tensor]) -> bool:
    """Whether any of them does, be it from a block type whose grid is not known."""
    return any(isinstance(each, QuantizedTensor | Decoded) for each in ancestry(tensors))


def _rebuilt(like: QuantizedTensor, grid: Grid, codes: Tensor, per_block: Callable[[str], Tensor]) -> QuantizedTensor:
    """`like` with other codes, and with `per_block(name)` as its scales, zeros and minimums.

    Scales that were quantised themselves stay so if they are cut between their own blocks, and else become floats.
    """
    fields, kinds = {}, {}
    for name in ("scales", "zeros", "minimums"):
        if getattr(like, name):
            view = per_block(name)
            nested = as_quantized(view)
            fields[name] = nested or view
            kinds[name] = nested.grid if nested else view.dtype
    return replace(like, grid=replace(grid, **kinds), codes=codes, **fields)  # type: ignore[arg-type]


def _with_rows(whole: QuantizedTensor, pick: Callable[[Tensor], Tensor]) -> QuantizedTensor:
    codes = pick(_as_matrix(whole.codes))
    if whole.grid.is_per_tensor:
        return replace(whole, codes=codes)
    return _rebuilt(whole, replace(whole.grid, rows=1), codes, lambda name: pick(_by_row(whole, name)))


def _by_row(matrix: QuantizedTensor, name: str) -> Tensor:
    found: Tensor = matrix.row_scales if name == "scales" else getattr(matrix, name)
    return _as_matrix(found)


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor if len(tensor.shape) == 2 else tensor.reshape(tensor.rows, tensor.columns)


def _sliced(view: Slice) -> QuantizedTensor | None:
    parent, top = view.parent, view.row
    if isinstance(parent, Slice):
        return _sliced(Slice(parent.parent, parent.row + top, parent.column + view.column, view.shape))
    if isinstance(parent, Joined) and not parent.axis:  # One expert of a stack owes nothing to the others' scales.
        index = bisect.bisect_right(parent.starts, top) - 1
        if view.rows and top + view.rows <= parent.starts[index + 1]:
            return _sliced(Slice(parent.parts[index], top - parent.starts[index], view.column, view.shape))
    whole = as_quantized(parent)
    if whole is None or (view.rows, view.columns) == (parent.rows, parent.columns):
        return whole
    rows = _with_rows(whole, lambda part: part[top : top + view.rows])
    return rows if view.columns == parent.columns else _with_columns(rows, view.column, view.column + view.columns)


def _with_columns(whole: QuantizedTensor, left: int, right: int) -> QuantizedTensor | None:
    codes = whole.codes[:, left:right]
    whole = replace(whole, input_factors=tuple(factors[left:right] for factors in whole.input_factors))
    if whole.scales.columns == 1:
        return replace(whole, grid=replace(whole.grid, columns=None), codes=codes, order=None)
    if whole.order:
        return replace(whole, codes=codes, order=whole.order[left:right])
    if left % whole.group:
        return None
    groups = slice(left // whole.group, ceil_div(right, whole.group))
    return _rebuilt(whole, whole.grid, codes, lambda name: getattr(whole, name)[:, groups])


def _joined(pieces: Sequence[QuantizedTensor], axis: int) -> QuantizedTensor | None:
    def kind(piece: QuantizedTensor) -> tuple[object, ...]:
        return piece.scheme, piece.grid.codes, piece.group, piece.order, not piece.zeros, not piece.minimums

    first = pieces[0]
    if any(kind(each) != kind(first) for each in pieces):
        return None
    if axis and (first.order or any(each.columns % first.group for each in pieces[:-1])):
        return None
    factors = [factors for each in pieces for factors in each.input_factors]
    if factors and any(len(each.input_factors) != 1 if axis else not each.input_factors for each in pieces):
        return None
    grid = replace(first.grid, rows=1, columns=first.group if axis else first.grid.columns)
    codes = concat([_as_matrix(each.codes) for each in pieces], axis)
    return replace(
        _rebuilt(first, grid, codes, lambda name: concat([_by_row(each, name) for each in pieces], axis)),
        input_scales=tuple(dict.fromkeys(scale for each in pieces for scale in each.input_scales)),
        input_factors=(concat(factors),) if axis and factors else tuple(dict.fromkeys(factors)),
    )
