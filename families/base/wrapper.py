"""A model with vision or audio, as what it is to weightcast: a language model with other things around it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...common.fields import Fields, boolean
from ..naming import Naming
from ..rules import changed

TEXT_CONFIG = "text_config"


class Place(NamedTuple):
    """Where a wrapper keeps the language model's tensors."""

    base: str
    head: str


BESIDE = Place("language_model.model.", "language_model.lm_head")
WITHIN = Place("model.language_model.", "lm_head")


@dataclass(frozen=True)
class Wrapper:
    model_type: str
    architecture: str
    places: Sequence[Place]
    """The first is the one that its makers publish."""
    others: str
    """A pattern for the start of the names of all its other tensors."""
    tied: bool = False
    """What transformers takes if the top level lacks `tie_word_embeddings`."""

    def with_wrapped(self, *namings: Naming) -> list[Naming]:
        """The language model's own namings, and then each of them in each place."""
        return [*namings, *(self._moved(naming, place) for place in self.places for naming in namings)]

    def _moved(self, naming: Naming, place: Place) -> Naming:
        left_out = "|".join(filter(None, (self.others, naming.left_out)))
        return replace(naming.having({"head": place.head}), base=place.base, left_out=left_out)

    def text_config(self, fields: Fields) -> Fields:
        """The language model's keys. Either level can tie the head, which a stored head unties again."""
        if fields.raw(TEXT_CONFIG) is None:
            return fields
        text = fields.section(TEXT_CONFIG)
        if fields.get("tie_word_embeddings", boolean, self.tied):
            return changed(text, {"tie_word_embeddings": True})
        return text
