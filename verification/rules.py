"""What verification asks of a target."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..canonical.config import Config
from ..canonical.model import DecoderModel, Model
from ..canonical.tokenizer import Tokenizer
from ..common.errors import import_extra
from ..engines.session import Session
from ..storage.location import Location
from .export import Export
from .folds import USUAL_FOLDS, Fold
from .report import Step
from .shortfalls import Shortfall
from .tokens import compare_tokenizers

FileCheck = Callable[[Export, Model | None], Iterable[str]]
"""Given an export, and its source if there is one: a sentence for each fault. It may raise InputError instead."""


class Dependency(NamedTuple):
    """An optional package. If it is missing, verification is refused: that is no fault of the export."""

    module: str
    extra: str
    """The extra of weightcast that installs it."""

    def require(self) -> None:
        import_extra(self.module, self.extra)


class Runtime(NamedTuple):
    """A target's real consumer, where that runs on a CPU."""

    dependency: Dependency
    start: Callable[[Export], Session]
    runs: str
    """What of the export it runs, as a noun for messages."""


@dataclass(frozen=True, kw_only=True)
class TargetRules:
    """The defaults suit a target that stores the model as it is, in a layout that `load` reads."""

    check_adapter: Callable[[Location, Model | None], tuple[dict[str, Step], DecoderModel | None]] | None = None
    """For an export that is no whole model: its steps but the logits, and the model that its consumer computes."""

    # Step 2, the structure.
    recognises: Callable[[Location], bool] | None = None
    """Tells an export that has no manifest. Only needed if no reader has the target's name."""
    dependencies: tuple[Dependency, ...] = ()
    """What opening an export needs."""
    open_as_stored: Callable[[Location, Model | None], Export] | None = None
    """Reads an export by its consumer's rules, or raises InputError. It gets the source too, if there is one.

    Without it, the export is read as any source is.
    """
    file_checks: tuple[FileCheck, ...] = ()
    """For what the files hold besides the model, such as a runtime's settings."""

    # Step 3, the values.
    shortfalls: tuple[Shortfall, ...] = ()
    """The known ways in which the target computes something else than the source. They are reported, and pass."""
    folds: tuple[Fold, ...] = USUAL_FOLDS
    """In order, they bring the source into the form of the export."""
    complete_config: Callable[[Config, Config], Config] | None = None
    """Given the stored config and the expected one: the first, with what the format never stores from the second."""
    takes_the_decoder: bool = False
    """Whether it is written from the decoder within a source that is otherwise known by name."""
    check_further_files: Callable[[Export, DecoderModel], Iterable[tuple[str, list[str]]]] | None = None
    """For weights that are no part of the decoder: what each part is called, and how it differs from the source's."""

    # Step 4, the logits.
    runtime: Runtime | None = None

    # Step 5, the tokens.
    check_tokens: Callable[[Export, Model, Tokenizer], Step] = compare_tokenizers
    """Given the export, the source and the source's tokenizer. An InputError fails the step."""
