"""Looking things up in the table."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from ...quantization.schemes import offered_by
from ...runtime_formats.quantized.form import FLOATS
from .table import ENGINES, GENERATIONS, KINDS, LIMITS, QUANTISED, ROWS, RUN, Row

_ROWS = {(row.engine, scheme): row for row in ROWS for scheme in row.schemes}


@dataclass(frozen=True)
class Cell:
    """What one engine does with one scheme, for a model of some kinds."""

    engine: str
    scheme: str
    kinds: tuple[str, ...]
    row: Row
    layouts: Sequence[str]
    """Those that it loads rightly, the one to write first. Empty if there is a `refusal`."""
    refusal: str | None
    """A sentence that says why it loads none."""
    misread: Sequence[str]
    """The layouts from which it would compute another model."""
    floats: tuple[str, ...]
    """The modules that must stay in floats, by the ends of their names."""

    @property
    def title(self) -> str:
        return ENGINES[self.engine].title

    @property
    def is_run(self) -> bool:
        """Whether the engine has computed it. Otherwise its source was only read."""
        return set(self.kinds) <= set(RUN.get(self.engine, {}).get(self.scheme, ()))


def cell(
    engine: str, scheme: str, kinds: Collection[str] = ("dense",), experts: Collection[str] = (QUANTISED,)
) -> Cell:
    """`experts` are the ways in which the model's experts are stored, if it has any: `QUANTISED`, `FLOATS` or both."""
    row = _ROWS.get((engine, scheme)) or Row(engine, [scheme], [])
    limits = [
        limit
        for limit in LIMITS
        if engine in limit.engines and scheme in limit.schemes and not set(kinds).isdisjoint(limit.kinds)
        if limit.experts is None or limit.experts in experts
    ]
    layouts = next((limit.layouts for limit in limits if limit.layouts), row.layouts)
    reason = next((limit.refusal for limit in limits if limit.refusal), None)
    if not layouts:
        reason = f"has no layer for {scheme} in this model"
    refusal = None
    if reason:
        layouts = ()
        refusal = f"{ENGINES[engine].title} {reason}."
    misread = list(row.misread)
    if any(limit.misreads for limit in limits):
        misread += row.layouts
    floats = tuple(module for limit in limits for module in limit.floats)
    return Cell(engine, scheme, tuple(kinds), row, layouts, refusal, misread, floats)


def engines_for(target: str) -> tuple[str, ...]:
    return tuple(name for name, engine in ENGINES.items() if engine.target == target)


def schemes_for(engine: str) -> tuple[str, ...]:
    """Those in which the engine's target can be written, whether or not the engine loads them."""
    return (FLOATS, *offered_by(ENGINES[engine].target))


def column(engine: str) -> Iterator[Cell]:
    """The engine's cell for each scheme and each kind of model."""
    return (cell(engine, scheme, [kind]) for scheme in schemes_for(engine) for kind in KINDS)


def gpu_notes(found: Cell) -> Iterator[str]:
    """On which generations of GPU TensorRT-LLM runs a quantised cell."""
    if not found.row.gpus:
        return
    note = f"TensorRT-LLM runs {found.scheme} on these GPUs: {in_words([GENERATIONS[g] for g in found.row.gpus])}."
    if "blackwell" not in found.row.gpus:
        note += " B200 and B300 refuse it: for those, use --quant fp8-static or --quant nvfp4."
    yield note


def in_words(items: Sequence[str], joiner: str = "and") -> str:
    """As in "a, b and c"."""
    *others, last = items
    return f"{', '.join(others)} {joiner} {last}" if others else last
