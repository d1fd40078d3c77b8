"""Which files of a Hugging Face folder hold the weights, and their tensors under their own names."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...canonical.checkpoint import WEIGHT_SUFFIXES
from ...common.errors import InputError, listing
from ...common.fields import Fields, text
from ...runtime_formats.safetensors import read_safetensors
from ...runtime_formats.text import read_fields
from ...storage.location import Location
from ...tensors.tensor import Tensor

INDEX = ".index.json"
ENTRIES = ("model.safetensors", f"model.safetensors{INDEX}", "pytorch_model.bin", f"pytorch_model.bin{INDEX}")
"""In transformers' order of preference. Nothing is globbed: folders hold second copies and optimiser states too."""
SUFFIXES = WEIGHT_SUFFIXES
_SHARD = re.compile(r"(.+?)(\.\w+)?-\d+-of-\d+(\.\w+)?(\.safetensors|\.bin)")


class WeightFiles(NamedTuple):
    tensors: dict[str, Tensor]
    files: tuple[str, ...]
    faults: list[str]
    """Where an index disagrees with its shards, in ways that transformers gets past."""


def entry_file(source: Location, config: Fields) -> Location:
    """The weight file or index to read: the one that the user named, else the one that transformers would take."""
    folder = source.folder
    if source.is_file() and source.name.endswith(SUFFIXES):
        shard = _SHARD.fullmatch(source.name)
        return _index_of(folder, shard) if shard else source
    if named := config.get("transformers_weights", text, None):
        return folder / named
    names = folder.names()
    if found := next((name for name in ENTRIES if name in names), None):
        return folder / found
    others = [name for name in names if name.endswith(SUFFIXES)]
    if shard := next(filter(None, map(_SHARD.fullmatch, others)), None):
        return _index_of(folder, shard)
    from ..common.unreadable import refuse_foreign

    refuse_foreign(folder)
    hint = f"If the weights are in {listing(others)}, give that file as the source." if others else "Fetch them."
    raise InputError(f"{folder} has a config.json but no weights: none of {listing(ENTRIES)}. {hint}")


def read_weights(entry: Location) -> dict[str, Tensor]:
    """The tensors of one weight file, or of all the files that an index names."""
    return read_weight_files(entry).tensors


def read_weight_files(entry: Location) -> WeightFiles:
    if not entry.name.endswith(".json"):
        return WeightFiles(read_file(entry), (entry.name,), [])
    listed: dict[str, list[str]] = defaultdict(list)
    for name, file in _homes(entry).items():
        listed[file].append(name)
    if not listed:
        raise InputError(f"{entry} has no weight_map, so it names no tensors. Download it again.")
    shards = {name: entry.parent / name for name in sorted(listed)}
    if missing := [name for name, shard in shards.items() if not shard.is_file()]:
        raise InputError(
            f"{entry} names {len(shards)} files, and these are missing: {listing(missing, 12)}. Download them."
        )
    contents, agrees = {}, True
    for name, shard in shards.items():
        contents[name] = read_file(shard)
        agrees &= contents[name].keys() == set(listed.pop(name))  # The next shard reuses the memory of these names.
    if agrees:
        tensors = dict(itertools.chain.from_iterable(held.items() for held in contents.values()))
        return WeightFiles(tensors, (entry.name, *shards), [])
    homes = _homes(entry)
    return WeightFiles(
        _gather(entry, homes, contents), (entry.name, *shards), list(_disagreements(entry, homes, contents))
    )


def _homes(index: Location) -> Mapping[str, str]:
    """The file of each tensor."""
    listed = read_fields(index, tensor_level=2).section("weight_map")
    if set(map(type, listed.values.values())) <= {str}:
        return listed.values
    return {name: listed.get(name, text) for name in listed.values}


def read_file(file: Location) -> dict[str, Tensor]:
    if file.name.endswith(".safetensors"):
        return read_safetensors(file).tensors
    from ...runtime_formats.torch.reader import read_state_dict  # slow to import, and seldom needed

    return read_state_dict(file)


def _gather(index: Location, homes: Mapping[str, str], shards: Mapping[str, dict[str, Tensor]]) -> dict[str, Tensor]:
    """Like transformers, take all that the shards hold. The index settles which of two copies counts."""
    tensors: dict[str, Tensor] = {}
    for shard, contents in shards.items():
        for name, tensor in contents.items():
            if name in tensors and name not in homes:
                raise InputError(
                    f"{tensor.label} is in a second shard too, and {index} lists neither. Download it again."
                )
            if name not in tensors or homes[name] == shard:
                tensors[name] = tensor
    return tensors


def _disagreements(index: Location, homes: Mapping[str, str], shards: Mapping[str, dict[str, Tensor]]) -> Iterator[str]:
    if absent := [f"{name} in {shard}" for name, shard in homes.items() if name not in shards[shard]]:
        yield f"{index} lists tensors that are not where it says: {listing(absent, 3)}. Download the checkpoint again."
    misplaced = ((name, shard) for shard, held in shards.items() for name in held if homes.get(name, shard) != shard)
    if twice := [f"{name} in {homes[name]} and {shard}" for name, shard in misplaced]:
        yield f"The shards of {index} store tensors twice: {listing(twice, 3)}. Download the checkpoint again."


def _index_of(folder: Location, shard: re.Match[str]) -> Location:
    stem, variant, later_variant, suffix = shard.groups("")
    index = folder / f"{stem}{suffix}.index{variant or later_variant}.json"
    if not index.is_file():
        raise InputError(f"{folder / shard.string} is one shard of several, and {index.name} is missing. Download it.")
    return index
