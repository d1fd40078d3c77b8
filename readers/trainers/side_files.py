"""The files beside a run's weights, laid over those of the model that --config names."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ...canonical.model import Model
from ...common.fields import Fields, integer, list_of
from ...storage.layered import LayeredFolder
from ...storage.location import Location
from ..common.generation import generation_file
from ..common.saved_over_base import files_over, is_text_file, with_tokens_of
from ..tokenizers import find_tokenizer
from .config import NAME, Described
from .folders import weight_files

_GENERATION = "generation_config.json"


@dataclass(frozen=True)
class SideFiles:
    homes: Sequence[Location]
    """The run's folders, from the nearest on."""
    held: Described | None
    """The run's own config.json."""
    given: Described | None
    config: Location | Fields | None
    """--config, as it was given."""

    @property
    def base(self) -> Location | None:
        return self.given.folder if self.given else None

    @cached_property
    def folder(self) -> Location | None:
        """That from which files travel. Beside a run's config lie the code and the modules that it names."""
        own = self.held.folder if self.held else None
        folder = self.base or own or next((home for home in self.homes if any(map(is_text_file, home.names()))), None)
        if self.base and own:
            passed_over = (NAME, *weight_files(own))
            names = (name for name in own.names() if name not in passed_over and not name.startswith("adapter_"))
            folder = LayeredFolder(self.base, own, (name for name in names if not is_text_file(name)))
        home = next((home for home in self.homes if _GENERATION in home.names()), None)
        return LayeredFolder(folder, home, [_GENERATION]) if folder and home else folder

    @cached_property
    def generation(self) -> Fields | None:
        return generation_file(self.folder) if self.folder else None

    def laid_over(self, model: Model, overrides: Collection[str], more_weight_files: Sequence[str] = ()) -> Model:
        """`model` was read with `folder` and `generation`."""
        if not model.tokenizer and isinstance(self.config, Location) and self.config.name == NAME:
            model = replace(model, tokenizer=find_tokenizer(self.config.parent))
        before = model.tokenizer
        for home in reversed(self.homes):
            model = files_over(model, home)
        is_set = any(key.endswith("_token_id") for key in overrides)
        if model.tokenizer and model.tokenizer is not before and not is_set:
            model = replace(model, generation=with_tokens_of(model.tokenizer, model.generation))
        checkpoint = model.checkpoint
        assert checkpoint
        if self.generation:  # It is copied only if it has every stop id.
            in_file = self.generation.get("eos_token_id", list_of(integer), ())
            stop_ids = tuple(id for id in checkpoint.generation.stop_ids if id in in_file)
            checkpoint = replace(checkpoint, generation=replace(checkpoint.generation, stop_ids=stop_ids))
        weights = (*weight_files(self.folder), *more_weight_files) if self.folder else ()
        return replace(model, checkpoint=replace(checkpoint, weight_files=weights))
