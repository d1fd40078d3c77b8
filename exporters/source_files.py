"""Files of the source's folder as parts of a plan: licences, and what --include names."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ..canonical.model import Model
from ..common.errors import InputError
from ..runtime_formats.manifest import FOLDER_MANIFEST
from ..runtime_formats.plan import OutputFile, Plan
from ..storage.location import Location
from ..tensors.dtypes import U8
from ..tensors.stored import Stored
from ..tensors.tensor import Tensor

_LICENCE = re.compile(
    r"([\w.-]*[_.-])?(licen[cs]es?|notices?|copying|copyright|use[_-]policy|terms([_-]of[_-]use)?)([_.-][\w.-]*)?",
    re.IGNORECASE,
)
_NOT_TEXT = (".py", ".json", ".safetensors", ".bin", ".pt")
_MOST_LEVELS = 8
"""A link may lead back to a folder above it."""


def is_licence(name: str) -> bool:
    return _LICENCE.fullmatch(name.replace(" ", "_")) is not None and not name.endswith(_NOT_TEXT)


def copy_of(folder: Location, name: str) -> Tensor:
    """A file's bytes, which are streamed like a tensor's."""
    source = (folder / name).open()
    return Stored(source, 0, (source.size,), U8, name)


def files_below(folder: Location, names: Iterable[str] | None = None, levels: int = _MOST_LEVELS) -> Iterator[str]:
    """The paths of the files among `names`, and of all in the folders among them. Hidden ones are passed over."""
    for name in folder.names() if names is None else names:
        if name.startswith(".") or name == "__pycache__":
            continue
        if (folder / name).is_file():
            yield name
        elif levels:
            yield from (f"{name}/{path}" for path in files_below(folder / name, None, levels - 1))


def with_source_files(plan: Plan, model: Model, include: Sequence[str]) -> Plan:
    """The plan of a folder, with the source's licences and the files that the patterns of `include` match."""
    folder, written = model.folder, {FOLDER_MANIFEST, *(file.name for file in plan.files)}
    if folder is None:
        if include:
            raise InputError("--include copies files from the source's folder, and this source has none.")
        return plan
    wanted = [*files_below(folder, filter(is_licence, folder.names()))]
    for pattern in include:
        found = _matching(folder, pattern)
        if not found:
            raise InputError(f"--include {pattern} matches no file in {folder}. Correct it, or leave it out.")
        if mixed := next((name for name in found if name not in written and _is_loaded_as_weights(name)), None):
            raise InputError(
                f"--include {pattern} matches {mixed}, which a consumer would mix up with the export's own weights. "
                "Give a narrower pattern."
            )
        wanted += found
    copies = (OutputFile(name, [copy_of(folder, name)]) for name in dict.fromkeys(wanted) if name not in written)
    return replace(plan, files=[*plan.files, *copies])


def _matching(folder: Location, pattern: str) -> list[str]:
    """As in a shell, `*` stays within one folder. A folder that matches is taken whole."""
    first, _, rest = pattern.removeprefix("./").partition("/")
    if first == "**":
        tails = (rest or "*", f"*/{rest or '*'}")
        return [path for path in files_below(folder) if any(fnmatch.fnmatchcase(path, tail) for tail in tails)]
    names = [name for name in folder.names() if name == first or fnmatch.fnmatchcase(name, first)]
    if rest:
        return [f"{name}/{path}" for name in names for path in _matching(folder / name, rest)]
    hidden = [name for name in names if first.startswith(".") and name.startswith(".") and (folder / name).is_file()]
    return [*files_below(folder, names), *hidden]


def _is_loaded_as_weights(name: str) -> bool:
    weights = r"(model|pytorch_model|adapter_model|rank\d+)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    return re.fullmatch(rf"{weights}|adapter_config\.json", name) is not None
