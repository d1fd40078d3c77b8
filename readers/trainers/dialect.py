"""A trainer's own names and orders, and the way from them to Hugging Face's."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from ...canonical.config import Config
from ...canonical.model import DecoderModel
from ...canonical.parts.norm import Norm
from ...common.errors import InputError, UnsupportedError
from ...families import Family, Naming
from ...families.naming.steps import InterleaveRope
from ...tensors.tensor import Tensor
from ..common.assemble import Expected, assemble, best_naming
from .saved import Saved, Settings

_LARGEST_MULTIPLE = 8192
"""Megatron pads to a multiple of 128 for each rank of tensor parallelism."""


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
    check_config: Callable[[Family, Config, Collection[str]], None] = lambda family, config, settled: None
    """Refuses a config that the trainer is not known to train, unless --set has settled those keys."""

    def is_among(self, names: Iterable[str]) -> bool:
        return any(map(re.compile(self.marker).search, names))

    def read(self, saved: Saved, family: Family, config: Config, settled: Collection[str], where: str) -> DecoderModel:
        """`settled` has the keys of the config that --set gives."""
        self.check_config(family, config, settled)
        settings = saved.settings or Settings(where, None)
        is_adjacent = settings.adjacent_pairs or self._has_adjacent_pairs(family, where)
        namings = [replace(n, steps=(InterleaveRope(), *n.steps)) if is_adjacent else n for n in self.namings]
        expected = best_naming(namings, config, saved.slices)
        slices = dict(saved.slices)
        if self.pads_vocabulary:
            rows = _cut_vocabulary(slices, expected, config)
            if "vocab_size" not in settled:
                _refuse_unless_padding(rows, config.vocab_size, settings)
        model = assemble(config, expected, slices, where=where, layout=saved.layout, family=family.model_type)
        return replace(model, tensors=_with_gains(model, settings))

    def _has_adjacent_pairs(self, family: Family, where: str) -> bool:
        if self.adjacent_pairs is None:
            return False
        if family.model_type not in self.adjacent_pairs:
            raise UnsupportedError(
                f"{where} has {self.trainer}'s names, whose meaning differs by family. weightcast knows it for "
                f"{', '.join(self.adjacent_pairs)}, but not for {family.model_type}. Convert it with {self.trainer}."
            )
        return self.adjacent_pairs[family.model_type]


def refuse_cut_tokens(model: DecoderModel, saved: Saved, dialect: Dialect) -> None:
    """A few added tokens fit in what could be padding. Only the run's tokenizer shows them."""
    embedding = best_naming(dialect.namings, model.config, saved.slices).slots.name_holding("embed.weight")
    rows, size = saved.slices[embedding][0].rows, model.config.vocab_size
    added: list[int] = []
    if rows > size and model.tokenizer:
        with suppress(InputError):  # A damaged tokenizer is reported where it is needed, and may yet be replaced.
            added = [id for id in model.tokenizer.ids_beyond(size) if id < rows]
    if added:
        raise _trained_rows(f"the tokenizer has {len(added):,} more", size, max(added) + 1)


def _cut_vocabulary(slices: dict[str, Sequence[Tensor]], expected: Expected, config: Config) -> int:
    """Cut both tables to the config's size. Returns how many rows they had."""
    rows = 0
    for name in (expected.slots.name_holding(table) for table in ("embed.weight", "head.weight")):
        if name in slices and len((table := slices[name][0]).shape) == 2:
            rows = max(rows, table.rows)
            slices[name] = [table[: config.vocab_size]]
    return rows


def _refuse_unless_padding(rows: int, size: int, settings: Settings) -> None:
    spare = rows - size
    if spare <= 0:
        return
    if settings.tokens is not None:
        if settings.tokens > size:
            raise _trained_rows(f"by {settings.origin} it is {settings.tokens:,}", size, min(settings.tokens, rows))
    elif settings.most_padding is not None:
        if spare > settings.most_padding:
            cause = f"by {settings.origin} at most {settings.most_padding:,} of the {rows:,} rows are padding"
            raise _trained_rows(cause, size, rows)
    elif not any(rows % multiple == 0 and spare < multiple for multiple in range(8, _LARGEST_MULTIPLE + 1, 8)):
        raise _trained_rows(f"no padding makes the embedding's {rows:,} rows of that", size, rows)


def _trained_rows(cause: str, size: int, enough: int) -> InputError:
    return InputError(
        f"The config has a vocabulary of {size:,}, but {cause}, so trained rows would be cut off. "
        f"Add --set vocab_size={enough} to keep them, or give the run's own count of tokens."
    )


def _with_gains(model: DecoderModel, settings: Settings) -> dict[str, Tensor]:
    """The tensors, with the gains of norms as the config has them: whole, or less 1."""
    tensors = dict(model.tensors)
    if settings.norms_less_one is not None and (shift := settings.norms_less_one - model.config.first(Norm).offset):
        for spec in model.config.tensors():
            if (spec.role, spec.kind) == ("norm", "weight"):
                tensors[spec.name] = tensors[spec.name].map(functools.partial(np.add, np.float32(shift)))
    return tensors
