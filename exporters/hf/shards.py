"""Cutting a folder's tensors into files."""

from __future__ import annotations

from collections.abc import Mapping

from ...runtime_formats.plan import OutputFile, shards_of, small_files
from ...runtime_formats.safetensors import safetensors_file
from ...runtime_formats.text import json_bytes
from ...tensors.tensor import Tensor


def weight_files(tensors: Mapping[str, Tensor], limit: int) -> list[OutputFile]:
    """One file, or shards and their index."""
    shards = shards_of(tensors, limit)
    if len(shards) == 1:
        return [safetensors_file("model.safetensors", tensors, {"format": "pt"})]
    files = {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: file for file, shard in files.items() for name in shard},
    }
    return [
        *small_files({"model.safetensors.index.json": json_bytes(index)}),
        *(safetensors_file(file, shard, {"format": "pt"}) for file, shard in files.items()),
    ]
