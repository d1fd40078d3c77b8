"""Cutting a folder's tensors into files."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping

from ...runtime_formats.plan import OutputFile, packed, shards_of
from ...runtime_formats.safetensors import safetensors_file
from ...tensors.tensor import Tensor

_METADATA = {"format": "pt"}
_NEXT_LINE = ",\n    "


def weight_files(tensors: Iterable[tuple[str, Tensor]], limit: int, metadata: Mapping[str, str]) -> list[OutputFile]:
    """One file, or shards and their index. Each has all of the `metadata` in its header."""
    metadata = {**_METADATA, **metadata}
    shards = shards_of(tensors, limit)
    if len(shards) == 1:
        return [safetensors_file("model.safetensors", shards[0], metadata)]
    files, lines = [], []
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        files.append(safetensors_file(name, shard, metadata))
        lines += packed(_weight_map_lines(shard, name, is_last=number == len(shards)))
    total = sum(tensor.nbytes for shard in shards for tensor in shard.values())
    opening = f'{{\n  "metadata": {{\n    "total_size": {total}\n  }},\n  "weight_map": {{\n    '
    return [OutputFile("model.safetensors.index.json", [opening.encode(), *lines, b"\n  }\n}\n"]), *files]


def _weight_map_lines(shard: Mapping[str, Tensor], file: str, is_last: bool) -> bytes:
    """`json` takes seconds and hundreds of megabytes to indent the whole map of a mixture."""
    members = json.dumps(dict.fromkeys(shard, file), separators=(_NEXT_LINE, ": "))[1:-1]
    return (members if is_last else members + _NEXT_LINE).encode()
