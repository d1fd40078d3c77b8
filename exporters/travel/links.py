"""Links out of the source's folder, which an export does not follow unless the user names them."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from ...canonical.model import Model
from ...common.errors import InputError
from ...storage.links import foreign_target, real_folders
from ...storage.local import LocalFile, LocalLocation
from ...storage.location import Location
from ...tensors.reading import ancestry
from ...tensors.stored import Stored
from .kinds import is_tokenizer_file


class Links:
    """Those in a folder of the model. `include` has the patterns of --include, or is None if that cannot help."""

    def __init__(self, model: Model, folder: Location, include: Sequence[str] | None) -> None:
        self._folder, self._can_include = folder, include is not None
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


def refuse_linked_text(model: Model, include: Sequence[str] | None) -> None:
    """For the templates and settings that were read with the tokenizer, of the source or of any other input."""
    for address in [address for files in model.origin.files.values() for address in files if "://" not in address]:
        file = Path(address)
        home = file.parent.parent if file.parent.name == "additional_chat_templates" else file.parent
        path = file.relative_to(home).as_posix()
        if is_tokenizer_file(path) and os.path.realpath(file) != os.path.join(os.path.realpath(home), path):
            is_source = model.folder is not None and model.folder.address == str(home)
            Links(model, LocalLocation(home), include if is_source else None).refuse([path])


def _known_parts(model: Model) -> list[str]:
    """The local files that have been read as the model's weights, config and vocabulary, and so are nothing else."""
    stored = (each for each in ancestry(islice(model.tensors.values(), 1)) if isinstance(each, Stored))
    files = [each.source.path for each in stored if isinstance(each.source, LocalFile)]
    opened = (address for role, read in model.origin.files.items() if role.startswith("lora") for address in read)
    files += [address for address in opened if os.path.basename(address) == "adapter_config.json"]
    if model.checkpoint and model.folder:
        files.append((model.folder / "config.json").address)
    if model.tokenizer and model.tokenizer.size:  # Asking for its size refuses what is no vocabulary.
        files.append(model.tokenizer.origin)
    return files
