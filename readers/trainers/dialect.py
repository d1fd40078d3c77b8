"""A trainer's own names and orders, and the way from them to Hugging Face's."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...canonical.config import Config
from ...canonical.model import Model
from ...canonical.parts.norm import Norm
from ...common.coded import Coded
from ...common.errors import UnsupportedError
from ...families import Family, Naming
from ...families.naming.steps import InterleaveRope
from ...tensors.tensor import Tensor
from ..common.assemble import Expected, assemble, best_naming
from .saved import Saved
from .settings import Settings


@dataclass(frozen=True)
class Dialect:
    trainer: str
    marker: str
    """A pattern for a name that only this trainer has."""
    namings: Sequence[Naming]
    """With rope's rows in Hugging Face's order."""
    adjacent_pairs: dict[str, bool] | None = None
    """If the family decides the order of rope's rows: the families for which it is known, and their order."""
    pads_vocabulary: bool = False
    never_ties: bool = False
    """Whether it trains the head apart from the embedding, whatever the model did before."""
    doubts: Callable[[Family, Config], Iterable[str]] = lambda family, config: ()

    def is_among(self, names: Iterable[str]) -> bool:
        return any(map(re.compile(self.marker).search, names))

    def read(self, saved: Saved, family: Family, config: Config, where: str) -> Model:
        settings = saved.settings or Settings(where, None)
        is_adjacent = settings.adjacent_pairs or self._has_adjacent_pairs(family, where)
        namings = [replace(n, steps=(InterleaveRope(), *n.steps)) if is_adjacent else n for n in self.namings]
        expected = best_naming(namings, config, saved.slices)
        slices, warnings = dict(saved.slices), list(self.doubts(family, config))
        if self.pads_vocabulary:
            warnings += _cut_vocabulary(slices, expected, config, settings)
        model = assemble(config, expected, slices, where=where, layout=saved.layout, family=family.model_type)
        return replace(model, tensors=_with_gains(model, settings), warnings=(*model.warnings, *warnings))

    def _has_adjacent_pairs(self, family: Family, where: str) -> bool:
        if self.adjacent_pairs is None:
            return False
        if family.model_type not in self.adjacent_pairs:
            raise UnsupportedError(
                f"{where} has {self.trainer}'s names, whose meaning differs by family. weightcast knows it for "
                f"{', '.join(self.adjacent_pairs)}, but not for {family.model_type}. Convert it with {self.trainer}."
            )
        return self.adjacent_pairs[family.model_type]


def _cut_vocabulary(
    slices: dict[str, Sequence[Tensor]], expected: Expected, config: Config, settings: Settings
) -> list[str]:
    """Cut both tables to the config's size, and warn if more goes than padding explains."""
    spare = 0
    for name in (expected.slots.name_holding(table) for table in ("embed.weight", "head.weight")):
        if name in slices and len((table := slices[name][0]).shape) == 2:
            spare = max(spare, table.rows - config.vocab_size)
            slices[name] = [table[: config.vocab_size]]
    if settings.most_padding is None or spare <= settings.most_padding:
        return []
    message = (
        f"The last {spare:,} rows of the embedding are cut off, but by {settings.origin} at most "
        f"{settings.most_padding:,} are padding. If the run added tokens, give their count with --set vocab_size=N."
    )
    return [Coded("vocabulary-cut", message)]


def _with_gains(model: Model, settings: Settings) -> dict[str, Tensor]:
    """The tensors, with the gains of norms as the config has them: whole, or less 1."""
    tensors = dict(model.tensors)
    if settings.norms_less_one is not None and (shift := settings.norms_less_one - model.config.first(Norm).offset):
        for spec in model.config.tensors():
            if (spec.role, spec.kind) == ("norm", "weight"):
                tensors[spec.name] = tensors[spec.name].map(functools.partial(np.add, np.float32(shift)))
    return tensors
