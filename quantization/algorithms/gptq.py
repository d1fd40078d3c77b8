"""GPTQ: columns are rounded in turn, and those that are left make up for the errors so far.

A row's error e costs e H e^T in the layer's output, where the Hessian H is the sum of x^T x over its inputs x. With
H = U D U^T, for U upper triangular with a diagonal of ones, that is the sum of D[k] * (e U)[k]^2. So column k should
cancel what U carries over from the columns before it, and what it still misses counts D[k].

Groups go whole, the most important first, and so do the columns within each. So a group's scale can be searched when
its turn comes, on the weights as they are by then, and the file needs no index of the order.

It runs on numpy's arrays or on torch's tensors, whichever the Hessian is.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...tensors.arrays import beside, namespace, to_numpy
from ...tensors.dtypes import F32, Array
from ..grid import Grid
from ..quantized_tensor import read_rows
from .encoder import Encoder, Fields
from .groups import Found
from .importance import typical
from .trials import searching, with_given_scales

_PANEL = 256
"""About so many columns are factored at once, and then get the errors of all earlier ones by one product."""
_RUN = 32
"""So many are rounded at once where a whole row has one scale."""
P = {"a": 0.5, "a0": 0.01, "b": 0.1, "bt": 8}


class _Group(NamedTuple):
    index: int
    """Its place among a row's scales."""
    columns: slice
    """In the order of rounding."""
    importance: Array
    feedback: Array


class _Panel(NamedTuple):
    columns: slice
    groups: list[_Group]
    shares: Array
    """[columns up to its end, its own]: how far an error in a column of an earlier group moves each target."""


class Factored(NamedTuple):
    """A Hessian, ready for any rows that meet its input."""

    importance: Array
    order: Array
    panels: list[_Panel]


def group_of(grid: Grid) -> int:
    """Grids that agree in this can share what `factor` returns."""
    return grid.columns or 0


def factor(hessian: Array, tokens: int, grid: Grid) -> Factored:
    """Factor an fp32 Hessian of so many tokens, in half as much memory again. It is left as it was."""
    xp = namespace(hessian)
    diagonal = to_numpy(hessian.diagonal())
    unit = typical(diagonal)
    damped = diagonal / F32.type(unit) + F32.type(P["b"] + P["bt"] / (tokens + 1))
    trust = (1 - P["a0"]) * tokens / (tokens + P["a"] * len(diagonal))
    groups = _in_order(damped, group_of(grid))
    order = np.concatenate([columns for _, columns in groups])
    panels: list[_Panel] = []
    for columns, members in reversed(list(_panels(groups))):
        own, so_far = beside(hessian, order[columns]), beside(hessian, order[: columns.stop])
        panel = hessian[own][:, so_far].T * (trust / unit)
        places = beside(hessian, np.arange(len(own)))
        panel[columns.start + places, places] = beside(hessian, damped[order[columns]])
        for later in panels:
            panel -= later.shares[: columns.stop] @ later.shares[columns].T
        root = _upper_root(panel[columns])
        above = panel[: columns.start] @ _inverse(root).T
        panels.append(_Panel(columns, members, xp.concatenate([above, root])))
    return Factored(damped, order, [_by_group(panel) for panel in reversed(panels)])


def _in_order(importance: Array, size: int) -> list[tuple[int, Array]]:
    """Each group's index and columns."""
    falling = np.argsort(-importance, kind="stable")
    if not size:
        return [(0, falling[start : start + _RUN]) for start in range(0, len(falling), _RUN)]
    owners = falling // size
    by_group = np.split(falling[np.argsort(owners, kind="stable")], range(size, len(falling), size))
    return sorted(enumerate(by_group), key=lambda group: -importance[group[1]].mean())


def _panels(groups: Sequence[tuple[int, Array]]) -> Iterator[tuple[slice, list[_Group]]]:
    start = stop = 0
    members = []
    for count, (index, columns) in enumerate(groups, 1):
        members.append(_Group(index, slice(stop, stop + len(columns)), None, None))
        stop += len(columns)
        if stop - start >= _PANEL or count == len(groups):
            yield slice(start, stop), members
            start = stop
            members = []


def _upper_root(square: Array) -> Array:
    """The upper triangular R with R R^T = `square`: Cholesky's factor, from the last row up."""
    xp = namespace(square)
    return xp.flip(xp.linalg.cholesky(xp.flip(square, (0, 1))), (0, 1))


def _inverse(square: Array) -> Array:
    return namespace(square).linalg.inv(square)


def _by_group(panel: _Panel) -> _Panel:
    """Split the root into what passes between groups, which replaces it, and what passes within each."""
    groups = []
    for group in panel.groups:
        root = panel.shares[:, _within(group, panel)]
        own = root[group.columns]
        pivots = own.diagonal()
        groups.append(group._replace(importance=(pivots * pivots)[None], feedback=(own / pivots).T))
        root[: group.columns.start] = root[: group.columns.start] @ _inverse(own)
    return panel._replace(groups=groups)


def _within(group: _Group, panel: _Panel) -> slice:
    return slice(group.columns.start - panel.columns.start, group.columns.stop - panel.columns.start)


def round_rows(encoder: Encoder, rows: range, factored: Factored) -> Fields:
    """Read some rows of the encoder's matrix, and round them."""
    weights = read_rows(encoder.matrix, rows)
    groups = encoder.grouped(weights)
    units = encoder.units(groups, rows)
    search = searching(encoder.grid)
    if encoder.grid.is_per_row:
        units[0, :, 0] = search(groups, factored.importance[None], units[:, :, 0]).scale_codes
    if encoder.grid.rows != 1 or encoder.grid.is_per_row:
        search = with_given_scales(search)
    like = factored.panels[0].shares
    errors = beside(like, np.take(weights, factored.order, axis=1))
    levels = namespace(like).empty_like(errors)
    all_units = beside(like, units)
    codes = namespace(like).empty_like(all_units)
    for panel in factored.panels:
        start = panel.columns.start
        targets = errors[:, panel.columns] + errors[:, :start] @ panel.shares[:start]
        for group in panel.groups:
            own, earlier = _within(group, panel), slice(start, group.columns.start)
            target = targets[:, own] + errors[:, earlier] @ panel.shares[earlier, own]
            found = search(target, group.importance, all_units[:, :, group.index], group.feedback)
            errors[:, group.columns] -= search.values(found, all_units[:, :, group.index])
            levels[:, group.columns] = found.levels
            codes[0, :, group.index] = found.scale_codes
            codes[1, :, group.index] = found.offset_codes
    if encoder.grid.is_per_row:
        codes[0] = all_units[0]
    in_place = np.take(to_numpy(levels), np.argsort(factored.order), axis=1)
    return encoder.encode(Found(in_place, *to_numpy(codes)), units)
