"""The files of a source's folder, and their bytes as parts of a plan."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ...storage.location import Location
from ...tensors.dtypes import U8
from ...tensors.stored import Stored
from ...tensors.tensor import Tensor

_MOST_LEVELS = 8
"""A link may lead back to a folder above it."""


def copy_of(folder: Location, name: str) -> Tensor:
    """A file's bytes, which are streamed like a tensor's."""
    source = (folder / name).open()
    return Stored(source, 0, (source.size,), U8, name)


def visible_names(folder: Location) -> list[str]:
    return [name for name in folder.names() if not name.startswith(".") and name != "__pycache__"]


def files_below(folder: Location, names: Iterable[str] | None = None, levels: int = _MOST_LEVELS) -> Iterator[str]:
    """The paths of the files among `names`, and of all in the folders among them. Hidden ones are passed over."""
    for name in visible_names(folder) if names is None else names:
        if (folder / name).is_file():
            yield name
        elif levels:
            yield from (f"{name}/{path}" for path in files_below(folder / name, None, levels - 1))
