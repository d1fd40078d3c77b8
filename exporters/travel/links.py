"""Links out of the source's folder, which an export does not follow unless the user names them."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from ...canonical.model import Model
from ...common.errors import InputError
from ...storage.links import foreign_target, real_folders
from ...storage.local import LocalFile
from ...tensors.reading import ancestry
from ...tensors.stored import Stored


class Links:
    """Those of one model's folder. `include` has the patterns of --include, and is None for a single-file target."""

    def __init__(self, model: Model, include: Sequence[str] | None) -> None:
        self._folder, self._can_include = model.folder, include is not None
        self._named = {pattern.removeprefix("./") for pattern in include or ()}
        self._homes = real_folders(_known_parts(model))

    def target_of(self, path: str) -> Path | None:
        """Where a link that is not to be followed leads. None for every other file."""
        return None if path in self._named else foreign_target(self._folder, path, self._homes)

    def refuse(self, needed: Iterable[str]) -> None:
        for path in needed:
            if target := self.target_of(path):
                flag = f", or add --include {shlex.quote(path)}" if self._can_include else ""
                raise InputError(
                    f"{self._folder / path} is a link to {target}, outside the model, and the export would publish "
                    f"that file. If it belongs to the model, replace the link with a copy of it{flag}."
                )


def _known_parts(model: Model) -> list[str]:
    """The local files that have been read as the model's weights, config and vocabulary, and so are nothing else."""
    stored = (each for each in ancestry(islice(model.tensors.values(), 1)) if isinstance(each, Stored))
    files = [each.source.path for each in stored if isinstance(each.source, LocalFile)]
    if model.checkpoint:
        files.append((model.folder / "config.json").address)
    if model.tokenizer and model.tokenizer.size:  # Asking for its size refuses what is no vocabulary.
        files.append(model.tokenizer.origin)
    return files
