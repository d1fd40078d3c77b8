"""Which files of a Hugging Face folder hold the weights, and their tensors under their own names."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ...common.errors import InputError, listing
from ...common.fields import Fields, text
from ...runtime_formats.safetensors import read_safetensors
from ...runtime_formats.text import read_fields
from ...storage.location import Location
from ...tensors.tensor import Tensor

INDEX = ".index.json"
ENTRIES = ("model.safetensors", f"model.safetensors{INDEX}", "pytorch_model.bin", f"pytorch_model.bin{INDEX}")
"""In transformers' order of preference. Nothing is globbed: folders hold second copies and optimiser states too."""
SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", INDEX)
_SHARD = re.compile(r"(.+?)(\.\w+)?-\d+-of-\d+(\.\w+)?(\.safetensors|\.bin)")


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
    if not entry.name.endswith(".json"):
        return read_file(entry)
    index = read_fields(entry, tensor_level=2).section("weight_map")
    homes = {name: index.get(name, text) for name in index.values}
    if not homes:
        raise InputError(f"{entry} has no weight_map, so it names no tensors. Download it again.")
    shards = {name: entry.parent / name for name in sorted(set(homes.values()))}
    if missing := [name for name, shard in shards.items() if not shard.is_file()]:
        raise InputError(
            f"{entry} names {len(shards)} files, and these are missing: {listing(missing, 12)}. Download them."
        )
    return _gather(entry, homes, ((name, read_file(shard)) for name, shard in shards.items()))


def read_file(file: Location) -> dict[str, Tensor]:
    if file.name.endswith(".safetensors"):
        return read_safetensors(file).tensors
    from ...runtime_formats.torch.reader import read_state_dict  # slow to import, and seldom needed

    return read_state_dict(file)


def _gather(
    index: Location, homes: dict[str, str], shards: Iterable[tuple[str, dict[str, Tensor]]]
) -> dict[str, Tensor]:
    """Like transformers, take all that the shards hold. The index settles which of two copies counts."""
    tensors: dict[str, Tensor] = {}
    for shard, contents in shards:
        for name, tensor in contents.items():
            if name in tensors and name not in homes:
                raise InputError(
                    f"{tensor.label} is in a second shard too, and {index} lists neither. Download it again."
                )
            if name not in tensors or homes[name] == shard:
                tensors[name] = tensor
    return tensors


def _index_of(folder: Location, shard: re.Match[str]) -> Location:
    stem, variant, later_variant, suffix = shard.groups("")
    index = folder / f"{stem}{suffix}.index{variant or later_variant}.json"
    if not index.is_file():
        raise InputError(f"{folder / shard.string} is one shard of several, and {index.name} is missing. Download it.")
    return index
