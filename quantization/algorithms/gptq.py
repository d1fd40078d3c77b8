"""GPTQ: columns are rounded in turn, and those that are left make up for the errors so far.

A row's error e costs e H e^T in the layer's output, where the Hessian H is the sum of x^T x over its inputs x. With
H = U D U^T, for U upper triangular with a diagonal of ones, that is the sum of D[k] * (e U)[k]^2. So column k should
cancel what U carries over from the columns before it, and what it still misses counts D[k].

Groups go whole, the most important first, and so do the columns within each. So a group's scale can be searched when
its turn comes, on the weights as they are by then, and the file needs no index of the order.

The Hessian may be torch's, on a GPU, which then factors it and does the products between panels. The groups are
searched on the processor all the same: they go column by column, and a GPU would spend its time starting kernels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from ...tensors.arrays import beside, namespace, take_columns, to_numpy
from ...tensors.dtypes import F32, Array
from ...tensors.tensor import Tensor
from ..grid import Grid
from ..quantized_tensor import read_rows
from .encoder import Encoder, Fields
from .groups import Found, GroupSearch
from .importance import guessed_importance, typical
from .trials import searching, with_given_scales

_PANEL = 256
"""About so many columns are factored at once, and then get the errors of all earlier ones by one product."""
_STRIP = 512
_RUN = 32
"""So many are rounded at once where a whole row has one scale."""
_GIANT = 1000
"""The most that one token counts, in typical tokens."""
_DAMPING = 0.08
_MEAN_DAMPING = 0.01
"""Added to the diagonal, as shares of its median and of its mean. The second guards against any giant that is left."""
_MOST_TRUST = 0.99
"""Below 1, so that no Hessian is too near to singular for fp32."""
_PRIOR_TOKENS = 16
"""What is assumed without data counts as so many tokens."""
_PLENTY_OF_TOKENS = 512


class _Group(NamedTuple):
    place: int
    """Among a row's scales."""
    columns: slice
    """In the order of rounding."""
    importance: Array
    feedback: Array


class _Panel(NamedTuple):
    columns: slice
    groups: list[_Group]
    shares: Array
    """Those among its own columns."""


class Factored(NamedTuple):
    """A Hessian, ready for any rows that meet its input."""

    tokens: int
    importance: Array
    order: Array
    shares: Array
    """[k, j]: how far an error in column j, of an earlier group, moves column k."""
    panels: list[_Panel]


def group_of(grid: Grid) -> int:
    """Grids that agree in this can share what `factor` returns."""
    return grid.columns or 0


def without_giants(inputs: Array) -> Array:
    """Some tokens' inputs, as a Hessian should count them: those far larger than the median are scaled down.

    In some layers, a sequence's first token is millions of times the others. Its output is as much larger and is
    normalised later, yet GPTQ would spoil the matrix for all other tokens to serve that one.
    """
    energies = np.einsum("ij,ij->i", inputs, inputs)
    most = _GIANT * typical(energies)
    if not len(inputs) or energies.max() <= most:
        return inputs
    return np.asarray(inputs * np.sqrt(most / energies.clip(min=most))[:, None])


def damped(diagonal: Array, tokens: int) -> tuple[Array, float]:
    """The diagonal to use for a Hessian of so many tokens, and the factor for its other entries.

    What it says of pairs of inputs is trusted as far as the tokens outnumber the inputs. Without that trust it is
    diagonal, and GPTQ is a search. With very few tokens, the diagonal too is drawn towards being even.
    """
    unit = typical(diagonal)
    trust = _MOST_TRUST * tokens / (tokens + len(diagonal) / 2)
    damping = _DAMPING + _MEAN_DAMPING * diagonal.mean() / unit + _PRIOR_TOKENS / (tokens + 1)
    return diagonal / F32.type(unit) + F32.type(damping), trust / unit


def factor(hessian: Array, tokens: int, grid: Grid, pool: Executor | None = None) -> Factored:
    """Factor an fp32 Hessian of so many tokens, in its own memory. A `pool` takes strips of the large products."""
    diagonal, trust = damped(to_numpy(hessian.diagonal()), tokens)
    groups = _in_order(diagonal, group_of(grid))
    order = np.concatenate([columns for _, columns in groups])
    _reorder(hessian, order)
    hessian *= trust
    places = beside(hessian, np.arange(len(order)))
    hessian[places, places] = beside(hessian, diagonal[order])
    cuts = list(_panels(groups))
    for columns, _ in reversed(cuts):
        _eliminate(hessian, columns, pool)
    panels = [_panel_of(hessian, columns, members) for columns, members in cuts]
    return Factored(tokens, diagonal, order, hessian, panels)


def _in_order(importance: Array, size: int) -> list[tuple[int, Array]]:
    """Each group's index and columns."""
    falling = np.argsort(-importance, kind="stable")
    if not size:
        return [(0, falling[start : start + _RUN]) for start in range(0, len(falling), _RUN)]
    owners = falling // size
    by_group = np.split(falling[np.argsort(owners, kind="stable")], range(size, len(falling), size))
    return sorted(enumerate(by_group), key=lambda group: -importance[group[1]].mean())


def _reorder(square: Array, order: Array) -> None:
    """`square[order][:, order]`, in place."""
    sources = order  # Where the row that belongs at each place lies by now.
    for start in range(0, len(order), _PANEL):
        places = np.arange(start, min(start + _PANEL, len(order)))
        wanted = sources[places]
        displaced, vacated = np.setdiff1d(places, wanted), np.setdiff1d(wanted, places)
        rows = square[beside(square, wanted)]
        square[beside(square, vacated)] = square[beside(square, displaced)]
        square[start : start + _PANEL] = take_columns(rows, order)
        moves = np.arange(len(order))
        moves[displaced] = vacated
        sources = moves[sources]


def _panels(groups: Sequence[tuple[int, Array]]) -> Iterator[tuple[slice, list[tuple[int, slice]]]]:
    """The columns of each, and the index and the columns of each of its groups."""
    start = stop = 0
    members = []
    for count, (index, columns) in enumerate(groups, 1):
        members.append((index, slice(stop, stop + len(columns))))
        stop += len(columns)
        if stop - start >= _PANEL or count == len(groups):
            yield slice(start, stop), members
            start = stop
            members = []


def _eliminate(hessian: Array, columns: slice, pool: Executor | None) -> None:
    """Turn these rows into those of the lower triangular R with H = R^T R, given that the rows below them are."""
    xp = namespace(hessian)
    rows, below = hessian[columns, : columns.stop], hessian[columns.stop :]
    width = _STRIP if pool else columns.stop

    def subtract(start: int) -> None:
        strip = slice(start, min(start + width, columns.stop))
        rows[:, strip] -= below[:, columns].T @ below[:, strip]

    list((pool.map if pool else map)(subtract, range(0, columns.stop, width)))
    root = xp.flip(xp.linalg.cholesky(xp.flip(rows[:, columns], (0, 1))), (0, 1))
    rows[:, : columns.start] = xp.linalg.inv(root) @ rows[:, : columns.start]
    rows[:, columns] = root.T


def _panel_of(root: Array, columns: slice, members: Sequence[tuple[int, slice]]) -> _Panel:
    """Split its rows of R into what passes between groups, which replaces them, and what passes within each."""
    xp = namespace(root)
    groups = []
    for index, own in members:
        block = to_numpy(root[own, own])
        pivots = block.diagonal()
        groups.append(_Group(index, own, (pivots * pivots)[None], block / pivots[:, None]))
        root[own, : own.start] = xp.linalg.inv(root[own, own]) @ root[own, : own.start]
    return _Panel(columns, groups, to_numpy(root[columns, columns]))


def round_rows(encoder: Encoder, rows: range, factored: Factored) -> Fields:
    """Read some rows of the encoder's matrix, and round them."""
    grid = encoder.grid
    weights = read_rows(encoder.matrix, rows)
    groups = encoder.grouped(weights)
    units = encoder.units(groups, rows)
    search = searching(grid)
    if grid.is_per_row:
        units[0, :, 0] = search(groups, factored.importance[None], units[:, :, 0]).scale_codes
    if grid.is_per_row or grid.rows != 1:
        search = with_given_scales(search)
    del groups
    prior = _prior(encoder.matrix, rows, factored.tokens)
    in_order = take_columns(weights, factored.order), take_columns(prior, factored.order)
    levels, scale_codes, offset_codes = _sweep(search, factored, *in_order, units)
    if grid.is_per_row:
        scale_codes = units[0]
    return encoder.encode(Found(take_columns(levels, np.argsort(factored.order)), scale_codes, offset_codes), units)


def _prior(matrix: Tensor, rows: range, tokens: int) -> Array:
    """A factor for each column's importance. With few tokens, it brings in what a search without data guesses."""
    if tokens >= _PLENTY_OF_TOKENS:
        return np.ones((1, matrix.columns), F32)
    share = _PRIOR_TOKENS / (_PRIOR_TOKENS + tokens)
    return np.asarray(1 + share * (guessed_importance(matrix, rows) - 1))


def _sweep(search: GroupSearch, factored: Factored, weights: Array, prior: Array, units: Array) -> Found:
    """Round group after group. `weights` are in the order of rounding, and each turns into its error."""
    levels = np.empty_like(weights)
    codes = np.empty_like(units)
    errors = beside(factored.shares, weights)
    for columns, groups, shares in factored.panels:
        start = columns.start
        targets = weights[:, columns] + to_numpy(errors[:, :start] @ factored.shares[columns, :start].T)
        for index, own, importance, feedback in groups:
            in_panel = slice(own.start - start, own.stop - start)
            target = weights[:, start : own.start] @ shares[in_panel, : in_panel.start].T
            target += targets[:, in_panel]
            found = search(target, importance * prior[:, own], units[:, :, index], feedback)
            weights[:, own] -= search.values(found, units[:, :, index])
            levels[:, own] = found.levels
            codes[0, :, index] = found.scale_codes
            codes[1, :, index] = found.offset_codes
        errors[:, columns] = beside(errors, weights[:, columns])
    return Found(levels, *codes)
