"""One folder's files laid over another's, such as those that an adapter or a run saved over its base's."""

from __future__ import annotations

from collections.abc import Iterable

from ..tensors.stored import ByteSource
from .location import Location


class LayeredFolder(Location):
    """`base`, in which the files and whole subfolders `names` are those of `top`.

    A name that `top` lacks hides the base's. As a model's `folder`, it decides what travels and what `verify` expects.
    """

    def __init__(self, base: Location, top: Location, names: Iterable[str]) -> None:
        super().__init__(base.opened)
        self._base, self._top, self._from_top = base, top, frozenset(names)

    def __str__(self) -> str:
        return str(self._base)

    @property
    def address(self) -> str:
        return self._base.address

    @property
    def name(self) -> str:
        return self._base.name

    @property
    def parent(self) -> Location:
        return self._base.parent

    def is_file(self) -> bool:
        return False

    def is_dir(self) -> bool:
        return True

    def names(self) -> list[str]:
        below = set(self._base.names()) - self._from_top
        return sorted(below | self._from_top.intersection(self._top.names()))

    def _layer(self, path: str) -> Location:
        return self._top if path.partition("/")[0] in self._from_top else self._base

    def _child(self, name: str) -> Location:
        return self._layer(name) / name

    def _open(self) -> ByteSource:
        return self._base.open()
