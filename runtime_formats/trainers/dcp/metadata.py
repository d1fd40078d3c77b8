"""What `.metadata` says: each tensor's boxes, and where their bytes lie."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from ....common import limits
from ....common.errors import InputError, UnsupportedError, damaged
from ....storage.location import Location
from ....tensors.dtypes import DType
from ...file_sets import reading
from ...torch.reader import Record, dtype_of
from ..boxes import Box, Shape, as_shape
from .records import Item, MetadataUnpickler, item_key

_TRAINING_STATE = re.compile(r"(^|\.)(optim[a-z_]*\d*|chained_\d+)\.|_extra_state|^(rng|rerun)_state")
"""The names of what is never read. Most of a checkpoint is the optimiser's."""


@dataclass
class Entry:
    shape: Shape
    dtype: DType
    path: tuple[str, ...]
    """The nested keys that the name joins with dots."""
    items: dict[Box, Item] = field(default_factory=dict)


@dataclass
class Metadata:
    tensors: dict[str, Entry] = field(default_factory=dict)
    objects: dict[str, Item] = field(default_factory=dict)
    """What was saved that is no tensor."""
    file_sizes: dict[str, int] = field(default_factory=dict)

    def add(self, file: Location) -> None:
        """Ranks that saved without collectives have a file each, and repeat the boxes that all of them hold."""
        unpickler = MetadataUnpickler(file.read_bytes(limits.DCP_METADATA_BYTES), str(file), _is_wanted)
        root = unpickler.load()
        self.file_sizes |= unpickler.file_sizes
        with reading(file):
            described, paths = root.state["state_dict_metadata"], root.state.get("planner_data") or {}
            limits.within(f"The tensor count of {file}", len(described), limits.TENSORS)
            places = root.state["storage_data"]
            for name in filter(_is_wanted, described):
                if not described[name].name.endswith(".TensorStorageMetadata"):
                    self.objects[name] = _item(unpickler.compact(places[item_key(name, None)]), file)
                    continue
                fields = described[name].state
                entry = self.tensors.setdefault(name, _entry(name, fields, paths.get(name, (name,)), file))
                for box in map(unpickler.compact, fields["chunks"]):
                    if 0 not in box.shape:
                        entry.items.setdefault(box, _item(unpickler.compact(places[item_key(name, box.corner)]), file))


def _is_wanted(name: str) -> bool:
    return not _TRAINING_STATE.search(name)


def _entry(name: str, fields: dict[str, Any], path: tuple[Any, ...], file: Location) -> Entry:
    properties = fields["properties"].state
    kind = properties["dtype"] if isinstance(properties, dict) else properties[0]  # a dict before torch 2.3
    if (dtype := dtype_of(kind)) is None:
        raise InputError(f"Tensor {name} in {file} is {kind.name}, which weightcast cannot read.")
    return Entry(as_shape(fields["size"]), dtype, tuple(map(str, path)))


def _item(place: Any, file: Location) -> Item:
    if isinstance(place, Item):
        return place
    if isinstance(place, Record) and place.state["transform_descriptors"]:
        raise UnsupportedError(
            f"{file} says that its items are compressed ({place.state['transform_descriptors'][0]}), so they cannot "
            "be read in pieces. Save the checkpoint again without the writer's _extensions."
        )
    raise damaged(file, "it does not say where a box lies")
