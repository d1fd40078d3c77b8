"""A run's weights under Hugging Face's published names, complete and with a tied head stored once."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...canonical.checkpoint import text_section
from ...canonical.config import Config
from ...canonical.model import Check, DecoderModel
from ...common.errors import InputError, UnsupportedError, listing
from ...common.fields import Fields
from ...families import Family, family_for
from ...families.draft_forms import DRAFTS
from ...families.drafts import is_draft
from ...runtime_formats.checks import Same, differing_blocks
from ...runtime_formats.quantized import is_quantized
from ...tensors.tensor import Tensor
from ..base import KEEP_BOTH
from ..common.assemble import best_naming
from ..common.wrapped_names import unwrap
from . import frozen, litgpt, megatron, torchtitan, torchtune
from .completeness import refuse_partial, refuse_short
from .config import layer_count
from .dialect import Dialect
from .heads import is_generator, is_lm_head
from .published import Matched, has_stacked_experts, top_module, under_the_bases_names, without_a_base
from .saved import Saved

_DIALECTS = (megatron.DIALECT, torchtitan.DIALECT, torchtune.DIALECT, litgpt.DIALECT)


def dialect_of(saved: Saved) -> Dialect | None:
    """None for Hugging Face's own names."""
    return next((dialect for dialect in _DIALECTS if dialect.is_among(saved.slices)), None)


def _stated_tie(fields: Fields) -> bool | None:
    stated = (section.get("tie_word_embeddings") for section in (fields.values, text_section(fields.values)))
    return next((bool(value) for value in stated if value is not None), None)


@dataclass
class RunWeights:
    """`tensors` is called with the config once that is final, and leaves its warnings and checks here."""

    saved: Saved
    base: frozen.Base | None
    settled: Collection[str]
    """The keys of the config that --set gives."""
    where: str
    warnings: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    has_the_bases_experts: bool = False
    """Whether they are stacked or apart as the base has them, which no family need then decide."""

    def tensors(self, fields: Fields) -> dict[str, Tensor]:
        """In the order of their names, as transformers saves them, whatever order the trainer had."""
        return dict(sorted(self._published(fields).items()))

    def _published(self, fields: Fields) -> dict[str, Tensor]:
        dialect = dialect_of(self.saved)
        try:
            family = family_for(fields)
            config = family.read_config(fields)
        except UnsupportedError:
            if dialect:
                raise
            return self._by_name(self._stored(), fields)
        if dialect:
            return self._translated(dialect, family, config)
        if not is_generator(fields):
            return self._by_name(self._stored(), fields)
        tensors = self._modelled(self._completed(self._stored(), family, config), fields)
        return tensors | self._drafts_of_base(tensors, fields, family, config)

    def _stored(self) -> dict[str, Tensor]:
        stored, warnings = unwrap(self.saved.first_slices, self.where)
        self.warnings += warnings
        return stored

    def _translated(self, dialect: Dialect, family: Family, config: Config) -> dict[str, Tensor]:
        model = dialect.read(self.saved, family, config, self.settled, self.where)
        self.warnings += model.warnings
        self.checks += model.checks
        return {name: tensor for name, _, tensor in family.namings[0].slots(model.config).write(model.tensors)}

    def _completed(self, stored: dict[str, Tensor], family: Family, config: Config) -> dict[str, Tensor]:
        """Sharded saves store a tied head twice, and do not say so."""
        naming, slots = best_naming(family.namings, config, stored)
        embed, head = slots.name_holding("embed.weight"), slots.name_holding("head.weight")
        if config.head.tied:
            copy = stored.pop(head, None)
            slots = slots.without(head)
            if copy and stored.setdefault(embed, copy) is not copy:
                self.checks.append(Same(stored[embed], copy, KEEP_BOTH))
        if self.saved.sizes_unknown:
            refuse_short(stored, slots, self.where)
            return stored  # What it lacks may have been in a file that is missing.
        missing = {name: slot for name, slot in slots.items() if name not in stored}
        is_of_this_model = any(name in slots for name in stored)
        if not missing or not is_of_this_model or self.saved.has_frozen:
            return stored
        if any(not (name in slots or naming.is_buffer(name) or naming.is_left_out(name)) for name in stored):
            missing.pop(head, None)  # The run may have had another head in its place.
        if self.base:
            return stored | self._noted(self.base.for_slots(missing))
        if self.saved.has_frozen is False:
            raise InputError(f"{self.where} was saved without its frozen weights: {listing(missing)}. {frozen.ADVICE}")
        return stored

    def _modelled(self, stored: dict[str, Tensor], fields: Fields) -> dict[str, Tensor]:
        """A family knows only the language model. The base has the names of the rest, and what the run left out."""
        has_more = any(key.endswith("_config") or "mtp" in key or "nextn" in key for key in fields.values)
        matched = self._matched(stored, fields.values) if has_more or has_stacked_experts(stored) else None
        if matched is None or matched.strangers:
            return without_a_base(stored, fields.values)
        self.has_the_bases_experts = has_stacked_experts(stored)
        return matched.tensors | self._from_base(matched, fields, takes_head=False)

    def _drafts_of_base(
        self, tensors: Mapping[str, Tensor], fields: Fields, family: Family, config: Config
    ) -> dict[str, Tensor]:
        """For a run that `_modelled` left without them: its names differ from the base's, or its config counts none."""
        if not self.base or family.model_type not in DRAFTS or is_quantized(tensors):
            return {}
        base = self.base.model
        is_alike = isinstance(base, DecoderModel) and len(base.config.layers) == len(config.layers)
        if not is_alike or base.family != family.model_type or any(is_draft(name, fields.values) for name in tensors):
            return {}
        naming, floats = best_naming(family.namings, config, tensors)[0].adapted(config), self.base.floats() or {}
        return self._noted(
            {name: floats[name] for name in naming.all_left_out(floats) if is_draft(name, fields.values)}
        )

    def _by_name(self, stored: dict[str, Tensor], fields: Fields) -> dict[str, Tensor]:
        if self.base and self.saved.sizes_unknown:
            refuse_short(stored, self.base.checkpoint.tensors, self.where)
        if matched := self._matched(stored, fields.values):
            stored = self._joined(matched, fields)
        elif self.saved.has_frozen is False:
            raise InputError(f"{self.where} was saved without its frozen weights. {frozen.ADVICE}")
        else:
            stored = without_a_base(stored, fields.values)
            if _stated_tie(fields):
                stored = self._without_tied_copy(stored, stored)
        refuse_partial(stored, fields.values, self.saved.sizes_unknown, self.where)
        return stored

    def _matched(self, stored: Mapping[str, Tensor], config: Mapping[str, Any]) -> Matched | None:
        """None without a base of the same type and depth."""
        if self.base is None:
            return None
        theirs = self.base.checkpoint
        if theirs.config.get("model_type") != config.get("model_type") and "model_type" not in self.settled:
            return None
        if layer_count(theirs.config) != layer_count(config):
            return None
        if is_quantized(stored):
            untouched = {name: tensor for name, tensor in theirs.tensors.items() if name not in stored}
            return Matched(dict(stored), {}, untouched) if stored.keys() <= theirs.tensors.keys() else None
        floats = self.base.floats()
        matched = under_the_bases_names(stored, floats, config) if floats else None
        return matched if matched and matched.tensors else None

    def _joined(self, matched: Matched, fields: Fields) -> dict[str, Tensor]:
        """A stranger is a module that the run added, unless the base has one left over that it may stand for."""
        own = {top_module(name) for name in matched.tensors}
        strangers, is_tied = matched.strangers, _stated_tie(fields)
        if is_tied is not False:
            strangers = self._without_tied_copy(strangers, matched.tensors)
        has_own_table = is_tied and any("embed" in name for name in matched.tensors)  # The base's head is stale then.
        taken = self._from_base(matched, fields, takes_head=is_generator(fields) and not (strangers or has_own_table))
        sizes = {tensor.size for name, tensor in matched.untouched.items() if not is_draft(name, fields.values)}
        unplaced = [
            name for name, each in strangers.items() if sizes and (top_module(name) in own or each.size in sizes)
        ]
        if unplaced := [name for name in unplaced if not is_lm_head(name)]:
            assert self.base
            raise UnsupportedError(
                f"{self.where} has tensors whose names in {self.base.folder} are not known: {listing(unplaced, 3)}. "
                f"If it saved the whole model, --config {self.base.folder / 'config.json'} keeps the names that it "
                "had in memory, which the release of transformers that trained it loads."
            )
        return matched.tensors | strangers | taken

    def _without_tied_copy(self, tensors: dict[str, Tensor], others: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A state dict has a tied embedding a second time, as its head. The embedding is among `others`."""
        head = tensors.get("lm_head.weight")
        alike = {name: each for name, each in others.items() if head and each.shape == head.shape}
        tables = [each for name, each in alike.items() if not is_lm_head(name) and not re.search(r"\.\d+\.", name)]
        if head is None or len(tables) != 1:
            return tensors
        if tables[0] is not head:
            if any(differing_blocks(tables[0][:1], head[:1])):
                return tensors  # Some classes never tie, whatever their config says.
            self.checks.append(Same(tables[0], head, KEEP_BOTH))
        return {name: tensor for name, tensor in tensors.items() if name != "lm_head.weight"}

    def _from_base(self, matched: Matched, fields: Fields, takes_head: bool) -> dict[str, Tensor]:
        """A run that saved all that it had still lacks the modules that its class never loaded."""
        is_whole = self.saved.has_frozen or self.saved.sizes_unknown
        own = {top_module(name) for name in matched.tensors}

        def is_taken(name: str) -> bool:
            if is_draft(name, fields.values):
                return is_generator(fields)
            if is_lm_head(name):
                return takes_head and not is_whole
            return not is_whole or top_module(name) not in own

        return self._noted({name: tensor for name, tensor in matched.untouched.items() if is_taken(name)})

    def _noted(self, taken: dict[str, Tensor]) -> dict[str, Tensor]:
        if taken and self.base:
            self.warnings.append(self.base.note(taken))
        return taken
