"""The layout, the grid and the exclusions with which the engines load a scheme, by the table."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from ....common.errors import UnsupportedError
from ....quantization.grid import Grid
from ....quantization.schemes import SCHEMES, Scheme, offered_by
from ....runtime_formats.quantized.form import FLOATS
from ....runtime_formats.quantized.layouts import LAYOUTS, Layout
from ....tensors.dtypes import DType
from ...serving.cells import Cell, cell, engines_for, in_words
from ...serving.table import QUANTISED

Shape = tuple[int, int]


@dataclass(frozen=True)
class Arrangement:
    layout: Layout
    cells: Sequence[Cell]
    """Those of the engines that are to load the folder."""
    for_odd_shapes: str
    """The advice for a model whose matrices are not whole blocks."""

    @property
    def floats(self) -> tuple[str, ...]:
        """The ends of the names of the modules that one of the engines needs in floats."""
        return tuple(module for each in self.cells for module in each.floats)

    @property
    def groups(self) -> list[int]:
        """The sizes of a group that all the engines have kernels for, the largest first, if there is a choice."""
        return [size for size in self.cells[0].row.groups if all(size in each.row.groups for each in self.cells)]

    def block(self, grid: Grid) -> Shape:
        """A matrix must be whole blocks of this shape. Engines refuse or misread any other."""
        return math.lcm(grid.rows or 1, *(each.row.tile for each in self.cells)), grid.columns or 1

    def fits(self, shape: Shape, grid: Grid) -> bool:
        rows, columns = self.block(grid)
        return shape[0] % rows == 0 and shape[1] % columns == 0

    def fitted(self, scheme: Scheme, matrices: Mapping[Shape, int], dtype: DType) -> Scheme:
        """The scheme with the group that makes the smallest folder. `matrices` counts those of each shape.

        Engines hold the scales of such groups in the model's `dtype`, so codes are chosen for scales of that type.
        """
        weights = Counter({shape: math.prod(shape) * count for shape, count in matrices.items()})

        def left_in_floats(grid: Grid) -> Counter[Shape]:
            return Counter({shape: size for shape, size in weights.items() if not self.fits(shape, grid)})

        def bits(grid: Grid) -> float:
            floats = left_in_floats(grid).total()
            return 16 * floats + (weights.total() - floats) * (grid.codes.bits + 16 / (grid.columns or 1))

        grids = [replace(scheme.weights, columns=size, scales=dtype) for size in self.groups] or [scheme.weights]
        grid = min(grids, key=bits)
        left = left_in_floats(grid)
        if 2 * left.total() > weights.total():
            ((example, _),) = left.most_common(1)
            raise UnsupportedError(
                f"--quant {scheme} needs matrices in whole blocks of {list(self.block(grids[-1]))}, and most of this "
                f"model's weights are in others, such as {list(example)}. {self.for_odd_shapes}"
            )
        return replace(scheme, weights=grid)


def arrange(
    scheme: str, engine: str | None, kinds: Collection[str], experts: Collection[str], is_kept: bool = False
) -> Arrangement:
    """For `engine`, or else for as many engines as can load one folder, provided that none would misread it."""
    cells = _cells(scheme, engine, kinds, experts)
    if layout := _most_loaded(cells):
        unblocked = (name for name in ("fp8", "fp8-static") if _most_loaded(_cells(name, engine, kinds, experts)))
        advice = next((f"Use --quant {name}." for name in unblocked), "Leave --quant out.")
        return Arrangement(LAYOUTS[layout], [each for each in cells if layout in each.layouts], advice)
    if able := [f"--for {each.engine}" for each in cells if _most_loaded([each])]:
        misreading = next(each for each in cells if each.refusal and each.misread)
        raise UnsupportedError(
            f"{misreading.refusal} It would misread the folder that the other engines load, so name yours: "
            f"add {in_words(able, 'or')}."
        )
    reason = cells[-1].refusal or f"A folder has no layer for these codes of {scheme}."
    others = "" if engine else " The other engines refuse it too."
    advice = "Use --quant none for floats." if is_kept else _ways_out(scheme, engine, kinds, experts)
    raise UnsupportedError(f"{reason}{others} {advice}")


def _cells(scheme: str, engine: str | None, kinds: Collection[str], experts: Collection[str]) -> list[Cell]:
    return [cell(name, scheme, kinds, experts) for name in ([engine] if engine else engines_for("hf"))]


def _most_loaded(cells: Sequence[Cell]) -> str | None:
    """The layout that most of the cells load, among those that can be written and that none misreads."""
    scheme, misread = SCHEMES[cells[0].scheme], {layout for each in cells for layout in each.misread}
    written = [name for name, layout in LAYOUTS.items() if layout.holds(scheme) and name not in misread]
    votes = Counter(name for each in cells for name in each.layouts if name in written)
    return max(votes, key=votes.__getitem__, default=None)


def dtypes_for(scheme: str, engine: str | None) -> set[str]:
    """Those of 16 bits in which `engine` computes the scheme, or else all engines that load its usual layout."""
    cells = [cell(engine, scheme)] if engine else arrange(scheme, None, ["dense"], experts=()).cells
    return {"bf16", "fp16"}.intersection(*(each.row.dtypes for each in cells if each.row.dtypes))


def _ways_out(scheme: str, engine: str | None, kinds: Collection[str], experts: Collection[str]) -> str:
    def is_loaded(name: str, experts: Collection[str]) -> bool:
        return _most_loaded(_cells(name, engine, kinds, experts)) is not None

    ways = []
    if schemes := [f"--quant {name}" for name in offered_by("hf") if is_loaded(name, experts)]:
        ways.append(f"Use {in_words(schemes, 'or')}.")
    if QUANTISED in experts and is_loaded(scheme, experts=[FLOATS]):
        ways.append("To round the rest and write the experts as floats, add --quant-exclude '*.experts'.")
    return " ".join(ways) or "Leave --quant out."
