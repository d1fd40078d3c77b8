"""DCP as safetensors: each file holds one rank's boxes under the tensors' full names, and their corners.

No whole shape is stored, so a missing last rank makes smaller tensors, which only a config can show.
"""

from __future__ import annotations

import re
from collections import defaultdict

from ...storage.location import Location
from ...tensors.tensor import Tensor
from ..file_sets import matching, ranks, reading, require_files
from ..safetensors import read_safetensors
from ..text import parse_json
from .boxes import Shape, as_shape, from_parts

_FILE = re.compile(r"shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors")


def shard_files(folder: Location) -> list[Location]:
    """Ranks count from 1. Each may have any of its numbered files, as it writes only those that it has a part of."""
    found = matching(folder, _FILE)
    first_of_rank = {int(match[1]): match.string for match in reversed(found)}
    last = found[-1].string.split("-", 2)[2]
    numbers = ranks(max(first_of_rank) + 1, folder)[1:]
    require_files(folder, (first_of_rank.get(rank, f"shard-{rank:05}-{last}") for rank in numbers))
    return [folder / match.string for match in found]


def read_shards(folder: Location) -> dict[str, Tensor]:
    parts: dict[str, list[tuple[Shape, Tensor]]] = defaultdict(list)
    for file in shard_files(folder):
        contents = read_safetensors(file)
        with reading(file):
            corners = parse_json(contents.metadata["DCP_SHARDING_INFO"].encode(), f"The header of {file}")
            for name, tensor in contents.tensors.items():
                parts[name].append((as_shape(corners[name]["saved_offsets"]), tensor))
    return {name: from_parts(own, _extent(own), f"Tensor {name} in {folder}") for name, own in parts.items()}


def _extent(parts: list[tuple[Shape, Tensor]]) -> Shape:
    filled = [part for part in parts if part[1].size] or parts
    ends = [map(sum, zip(corner, tensor.shape, strict=False)) for corner, tensor in filled]
    return tuple(map(max, zip(*ends, strict=False)))
