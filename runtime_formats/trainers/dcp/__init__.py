"""torch.distributed.checkpoint (DCP): `.metadata`, and `.distcp` files that hold each rank's boxes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import partial
from typing import Any

from ....common.errors import InputError, damaged, listing
from ....storage.location import Location
from ....tensors.stored import ByteSource
from ....tensors.tensor import Tensor
from ...file_sets import matching, ranks, require_files
from ..boxes import Boxed
from .items import open_box, read_item
from .metadata import Entry, Metadata
from .records import Item

_RANK_METADATA = re.compile(r"__(\d+)\.metadata")
_DATA = re.compile(r"__(\d+)_\d+\.distcp")
_MODEL_KEYS = ("model", "module", "state_dict", "model_state_dict")


def metadata_files(folder: Location) -> list[Location]:
    """These are written last, so an error here means that the save is not whole."""
    if ".metadata" in folder.names():
        return [folder / ".metadata"]
    if own := matching(folder, _RANK_METADATA):
        count = 1 + max(int(match[1]) for match in (*own, *matching(folder, _DATA)))
        return require_files(folder, (f"__{rank}.metadata" for rank in ranks(count, folder)))
    raise InputError(
        f"{folder} has no .metadata, so its save did not finish, or a copy skipped hidden files. "
        "Copy that file too, or use an earlier step."
    )


class Checkpoint:
    """Only the files that the metadata names are opened, since saving over a folder leaves old ones."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._metadata = folder, Metadata()
        self._files: dict[str, ByteSource] = {}
        for file in metadata_files(folder):
            self._metadata.add(file)

    def weights(self) -> dict[str, Tensor]:
        """The tensors of the model, without the keys that it was saved under."""
        entries = self._model_entries()
        self._open(item for entry in entries.values() for item in entry.items.values())
        return {name: self._tensor(name, entry) for name, entry in entries.items()}

    def object_named(self, name: str) -> Any:
        """What is no tensor, or None if nothing has that name."""
        if (item := self._metadata.objects.get(name)) is None:
            return None
        self._open([item])
        return read_item(self._files[item.file], item.offset, item.length)

    def _model_entries(self) -> dict[str, Entry]:
        """Those under a key such as "model"; or else those at the top; or else those under the only key."""
        holders: dict[tuple[str, ...], dict[str, Entry]] = {}
        for entry in self._metadata.tensors.values():
            if "." in entry.path[-1]:  # Counters and random states have no module.
                holders.setdefault(entry.path[:-1], {})[entry.path[-1]] = entry
        named = [keys for keys in holders if keys and keys[-1] in _MODEL_KEYS and "ema" not in keys]
        candidates = named or ([()] if () in holders else list(holders))
        if len(candidates) != 1:
            found = f"several sets of weights: {listing('.'.join(keys) for keys in candidates)}"
            raise InputError(
                f"{self._folder} holds {found if candidates else 'no weights'}. "
                'Give the checkpoint that has the model alone under the key "model".'
            )
        return holders[candidates[0]]

    def _open(self, items: Iterable[Item]) -> None:
        samples = {item.file: item for item in items if item.file not in self._files}
        places = {name: self._folder / name for name in samples}  # This refuses a path that leaves the folder.
        if not all(place.is_file() for place in places.values()):
            require_files(self._folder, places)
        self._files |= {name: place.open() for name, place in places.items()}
        for name, sample in samples.items():
            file, size = self._files[name], self._metadata.file_sizes[name]
            if file.size < size:
                cause = f"it has {file.size:,} bytes, but its metadata gives it {size:,}"
                raise damaged(file.name, cause, "cut short, or of another save")
            if file.size > size:
                read_item(file, sample.offset, sample.length)  # This names another kind of item.
                raise damaged(file.name, f"it goes on beyond byte {size:,}, where its metadata ends", "of another save")

    def _tensor(self, name: str, entry: Entry) -> Tensor:
        places = [(self._files[item.file], item.offset, item.length, box.shape) for box, item in entry.items.items()]
        block_bytes = places[0][0].block_bytes if places else ByteSource.block_bytes
        opener, label = partial(open_box, name, entry.dtype, places), f"Tensor {name} in {self._folder}"
        return Boxed(entry.shape, entry.dtype, list(entry.items), opener, label, block_bytes)
