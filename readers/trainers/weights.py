"""A run's weights under Hugging Face's names, complete and with a tied head stored once."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from ...canonical.config import Config
from ...canonical.model import Check
from ...common.coded import Coded
from ...common.errors import InputError, UnsupportedError, listing
from ...common.fields import Fields
from ...families import Family, family_for
from ...families.naming import Slot
from ...runtime_formats.checks import Same
from ...storage.location import Location
from ...tensors.tensor import Tensor
from ..base import KEEP_BOTH
from ..common.assemble import best_naming
from . import frozen, litgpt, megatron, torchtitan, torchtune
from .dialect import Dialect
from .saved import Saved

_DIALECTS = (megatron.DIALECT, torchtitan.DIALECT, torchtune.DIALECT, litgpt.DIALECT)


def dialect_of(saved: Saved) -> Dialect | None:
    """None for Hugging Face's own names."""
    return next((dialect for dialect in _DIALECTS if dialect.is_among(saved.slices)), None)


def _refuse_short(stored: Mapping[str, Tensor], whole: Mapping[str, Slot | Tensor], where: str) -> None:
    """One short tensor may mean a wrong size in the config. Most of them mean that the last rank's file is missing."""
    short = [name for name in whole if name in stored and stored[name].size < math.prod(whole[name].shape)]
    if 2 * len(short) > len(stored):
        raise InputError(
            f"Most tensors in {where} are smaller than the config implies, such as {short[0]}. The files of its last "
            "rank are missing, which their names cannot show; or this is another model's config."
        )


@dataclass
class Weights:
    """`tensors` is called with the config once that is final, and leaves its warnings and checks here."""

    saved: Saved
    base: Location | None
    """The folder that --config names."""
    where: str
    warnings: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)

    def tensors(self, fields: Fields) -> dict[str, Tensor]:
        dialect = dialect_of(self.saved)
        stored = self.saved.first_slices
        try:
            family = family_for(fields)
            config = family.read_config(fields)
        except UnsupportedError:
            if dialect:
                raise
            return stored | self._frozen_by_name(stored)
        return self._translated(dialect, family, config) if dialect else self._completed(stored, family, config)

    def _translated(self, dialect: Dialect, family: Family, config: Config) -> dict[str, Tensor]:
        model = dialect.read(self.saved, family, config, self.where)
        self.warnings += model.warnings
        self.checks += model.checks
        return {name: tensor for name, _, tensor in family.namings[0].slots(model.config).write(model.tensors)}

    def _completed(self, stored: dict[str, Tensor], family: Family, config: Config) -> dict[str, Tensor]:
        """Sharded saves store a tied head twice, and do not say so."""
        _, slots = best_naming(family.namings, config, stored)
        embed, head = slots.name_holding("embed.weight"), slots.name_holding("head.weight")
        if config.head.tied:
            copy = stored.pop(head, None)
            slots = slots.without(head)
            if copy and stored.setdefault(embed, copy) is not copy:
                self.checks.append(Same(stored[embed], copy, KEEP_BOTH))
        if self.saved.sizes_unknown:
            _refuse_short(stored, slots, self.where)
            return stored  # What it lacks may have been in a file that is missing.
        missing = {name: slot for name, slot in slots.items() if name not in stored}
        is_of_this_model = any(name in slots for name in stored)
        if not missing or not is_of_this_model or self.saved.has_frozen:
            return stored
        if self.base and frozen.has_weights(self.base):
            return stored | self._noted(frozen.for_slots(missing, self.base))
        if self.saved.has_frozen is False:
            raise InputError(f"{self.where} was saved without its frozen weights: {listing(missing)}. {frozen.ADVICE}")
        return stored

    def _frozen_by_name(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        is_partial = self.saved.has_frozen is False
        if self.saved.has_frozen:
            return {}
        if self.base and frozen.has_weights(self.base):
            if self.saved.sizes_unknown:
                _refuse_short(stored, frozen.stored_in(self.base), self.where)
            return self._noted(frozen.by_name(stored, self.base, self.where, is_partial))
        if is_partial:
            raise InputError(f"{self.where} was saved without its frozen weights. {frozen.ADVICE}")
        message = f"No family describes this model, so nothing shows that {self.where} holds all of it. {frozen.ADVICE}"
        self.warnings.append(Coded("completeness-unknown", message))
        return {}

    def _noted(self, taken: dict[str, Tensor]) -> dict[str, Tensor]:
        if taken:
            self.warnings.append(frozen.note(taken, self.base))
        return taken
