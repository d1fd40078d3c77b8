"""One torch file of DTensors for each rank, as verl and accelerate save."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...common.arithmetic import ceil_div
from ...common.errors import InputError, UnsupportedError, listing
from ...storage.location import Location
from ...tensors.tensor import Tensor
from ..file_sets import matching, ranks, reading, require_files
from ..torch.reader import Record, read_torch
from .boxes import NOT_ONE_SAVE, Shape, as_shape, from_parts

_FILE = re.compile(
    r"(?P<stem>model_world_size_(?P<count>\d+)_rank_|pytorch_model_fsdp_0_rank)(?P<rank>\d+)(?P<suffix>\.pt|\.bin)"
)
_SAVE_AS_DCP = "Save the model with torch.distributed.checkpoint, or as a full state dict."


class _Shard(NamedTuple):
    tensor: Tensor
    whole_shape: Shape
    cuts: tuple[tuple[int, int], ...]
    """For each axis of the mesh that cuts the tensor: the tensor's axis, and this rank's place along the mesh's."""
    mesh_size: int


def rank_files(folder: Location, at_least: int = 0) -> list[Location]:
    """In the order of the ranks. Only verl's names say how many there are."""
    found = matching(folder, _FILE)
    if len(stems := {match["stem"] for match in found}) > 1:
        raise InputError(
            f"{folder} has the files of two saves: {listing(f'{stem}*' for stem in sorted(stems))}. Keep only one's."
        )
    count = max(at_least, *(int(match["count"] or int(match["rank"]) + 1) for match in found))
    stem, suffix = found[0].group("stem", "suffix")
    return require_files(folder, (f"{stem}{rank}{suffix}" for rank in ranks(count, folder)))


def read_ranks(folder: Location) -> dict[str, Tensor]:
    plain: dict[str, Tensor] = {}
    shards: dict[str, dict[tuple[tuple[int, int], ...], _Shard]] = defaultdict(dict)
    for rank, file in enumerate(rank_files(folder)):
        with reading(file):
            for name, value in read_torch(file).items():
                if isinstance(value, Tensor):  # A whole copy, such as a buffer.
                    plain.setdefault(name, value)
                elif isinstance(value, Record):
                    shard = _shard(name, value, file, rank)
                    shards[name].setdefault(shard.cuts, shard)  # Under hybrid sharding, later ranks repeat it.
    rank_files(folder, at_least=max((each.mesh_size for own in shards.values() for each in own.values()), default=0))
    with reading(folder):
        return plain | {name: _joined(list(own.values()), f"Tensor {name} in {folder}") for name, own in shards.items()}


def _shard(name: str, value: Record, file: Location, rank: int) -> _Shard:
    if not value.name.endswith(".DTensor"):
        raise UnsupportedError(f"{name} in {file} is a {value.name}, and not a DTensor. {_SAVE_AS_DCP}")
    fields = _fields(value)
    spec = _fields(fields["_spec"])
    mesh, placements = _fields(spec["mesh"]), spec["placements"]
    places = as_shape(mesh.get("_coordinate_on_dim") or [rank])
    cuts = []
    for placement, place in zip(placements, places, strict=True):
        kind = placement.name.rpartition(".")[2]
        if kind == "Shard":
            cuts.append((_axis(placement), place))
        elif kind != "Replicate":
            raise UnsupportedError(f"{name} in {file} has the placement {kind}, which is no plain box. {_SAVE_AS_DCP}")
    local, all_ranks = fields["_local_tensor"], mesh.get("_rank_map", mesh.get("mesh"))
    if not isinstance(local, Tensor):
        raise UnsupportedError(f"{name} in {file} is quantised or not a plain tensor. {_SAVE_AS_DCP}")
    local.label = f"Tensor {name} in {file}"
    return _Shard(local, as_shape(value.args[2]), tuple(cuts), all_ranks.size if isinstance(all_ranks, Tensor) else 0)


def _fields(record: Record) -> dict[str, Any]:
    """The state of a class with slots is a pair of dicts, either of which may be None."""
    states = record.state if isinstance(record.state, tuple) else [record.state]
    return {key: value for state in states for key, value in (state or {}).items()}


def _axis(shard: Record) -> int:
    return int(shard.state["dim"] if isinstance(shard.state, dict) else (shard.state or shard.args)[0])


def _joined(shards: Sequence[_Shard], label: str) -> Tensor:
    """Of n rows on W ranks, each has ⌈n/W⌉ until they run out. Later axes of the mesh cut what earlier ones left."""
    counts = [1 + max(place for _, place in cuts) for cuts in zip(*(shard.cuts for shard in shards), strict=True)]
    parts: list[tuple[Shape, Tensor]] = []
    for shard in shards:
        corner, shape = [0] * len(shard.whole_shape), list(shard.whole_shape)
        for (axis, place), count in zip(shard.cuts, counts, strict=True):
            each = ceil_div(shape[axis], count)
            start = min(place * each, shape[axis])
            corner[axis] += start
            shape[axis] = min(each, shape[axis] - start)
        if shard.tensor.shape != tuple(shape) and (shard.tensor.size or 0 not in shape):
            raise InputError(f"{shard.tensor.label} has shape {list(shard.tensor.shape)}, not {shape}. {NOT_ONE_SAVE}")
        if shard.tensor.size or not parts:
            parts.append((tuple(corner), shard.tensor))
    return from_parts(parts, shards[0].whole_shape, label)
