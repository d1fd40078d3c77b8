"""A folder in which some small files read as other bytes. The files themselves are not touched."""

from __future__ import annotations

from collections.abc import Mapping

from ..tensors.stored import ByteSource, HeldFile
from .layered import LayeredFolder
from .location import Location


class EditedFolder(LayeredFolder):
    def __init__(self, folder: Location, contents: Mapping[str, bytes]) -> None:
        super().__init__(folder, folder, ())
        self._contents = contents

    def _child(self, name: str) -> Location:
        file = super()._child(name)
        return _EditedFile(file, self._contents[name]) if name in self._contents else file


class _EditedFile(LayeredFolder):
    """It keeps the name, the address and the identity of the file that it stands for."""

    def __init__(self, file: Location, data: bytes) -> None:
        super().__init__(file, file, ())
        self._data = data

    def is_file(self) -> bool:
        return True

    def is_dir(self) -> bool:
        return False

    def _open(self) -> ByteSource:
        original = super()._open()
        return HeldFile(self._data, original.name, original.identity)
