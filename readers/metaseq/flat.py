"""Undoing FSDP, which joins parameters into flat tensors and deals each out in equal, zero-padded shards."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from ...common import limits
from ...common.arithmetic import ceil_div
from ...common.errors import InputError, listing
from ...runtime_formats.file_sets import reading
from ...runtime_formats.trainers.boxes import EqualShares
from ...tensors.tensor import Tensor
from .files import Checkpoint, FileSet
from .sizes import FlatContents, lengths_of


def flat_lengths(checkpoint: Checkpoint) -> dict[str, int]:
    """The length of each flat tensor, less the padding that the file declares."""
    lengths = {key: tensor.size for key, tensor in checkpoint.tensors.items() if "flat_param" in key}
    with reading(f"The shard_metadata of {checkpoint.name}"):
        for _, key, flat in _descriptions(checkpoint) if lengths else ():
            if key in lengths:
                lengths[key] -= operator.index(flat.get("padding", 0))
                if not 0 <= lengths[key] <= checkpoint.tensors[key].size:
                    raise ValueError
    return lengths


def stated_contents(checkpoint: Checkpoint) -> FlatContents | None:
    """The contents that the file's own shard_metadata gives, if it has any."""
    contents: FlatContents = {}
    total = 0
    with reading(f"The shard_metadata of {checkpoint.name}"):
        for prefix, key, flat in _descriptions(checkpoint):
            total += len(flat["names"])
            limits.within(f"The tensor count of {checkpoint.name}", total, limits.TENSORS)
            entries = zip(flat["names"], map(_shape, flat["shapes"]), strict=True)
            contents[key] = [(prefix + name, shape) for name, shape in entries]
    return contents or None


def _descriptions(checkpoint: Checkpoint) -> Iterator[tuple[str, str, Any]]:
    """For each flat tensor: the prefix of its parameters' names, its own name, and what FSDP says about it."""
    for wrapper in checkpoint.metadata or ():
        prefix = wrapper["fsdp_path"] and wrapper["fsdp_path"] + "."
        yield from ((prefix, prefix + key, flat) for key, flat in wrapper["params"].items())


def _shape(sizes: Any) -> tuple[int, ...]:
    if len(sizes) > 2 or not all(type(size) is int and 0 < size < 2**40 for size in sizes):
        raise ValueError
    return tuple(sizes)


def count_shards(contents: FlatContents, checkpoint: Checkpoint) -> int:
    """How many shards there must be, going by the first one's share of the longest flat tensor."""
    lengths, found = lengths_of(contents), flat_lengths(checkpoint)
    if odd := sorted(lengths.keys() ^ found.keys()):
        raise InputError(f"{checkpoint.name} and its description disagree about {listing(odd)}. Download it again.")
    key = max(lengths, key=lengths.__getitem__)
    return max(1, round(lengths[key] / max(1, found[key])))


class Part:
    """The shards of one tensor-parallel part. All but the first are opened on first use: 175B has 992 files."""

    def __init__(self, files: FileSet, index: int, first: Checkpoint, contents: FlatContents) -> None:
        self.files, self.index, self.contents = files, index, contents
        self.lengths = lengths_of(contents)
        self._shards = {0: self._flat_tensors(first, 0)}
        self._unflattened = {name: tensor for name, tensor in first.tensors.items() if name not in contents}
        self._first_name = first.name

    def tensors(self) -> dict[str, Tensor]:
        tensors = dict(self._unflattened)
        for key, entries in self.contents.items():
            flat, begin = self._share(key, 0), 0
            if self.files.shards > 1:
                flat = EqualShares(self.lengths[key], self.files.shards, flat, partial(self._share, key))
            for name, shape in entries:
                tensors[name] = flat[begin : (begin := begin + math.prod(shape))].reshape(*shape)
                tensors[name].label = f"Tensor {name} in {self._first_name}"
        return tensors

    def _share(self, key: str, number: int) -> Tensor:
        return self._shard(number)[key]

    def _shard(self, number: int) -> Mapping[str, Tensor]:
        if number not in self._shards:
            self._shards[number] = self._flat_tensors(Checkpoint(self.files.file(self.index, number)), number)
        return self._shards[number]

    def check(self) -> Iterable[str]:
        """Open every shard, so that a bad one is found before anything is written."""
        for number in range(self.files.shards):
            self._shard(number)
        return ()

    def _flat_tensors(self, checkpoint: Checkpoint, number: int) -> dict[str, Tensor]:
        found = flat_lengths(checkpoint)
        for key in {**self.lengths, **found}:
            share = ceil_div(self.lengths.get(key, 0), self.files.shards)
            unpadded = max(0, min(share, self.lengths.get(key, 0) - number * share))
            if found.get(key) not in (share, unpadded):
                raise InputError(
                    f"{key} in {checkpoint.name} has {found.get(key, 0):,} values, but the model's sizes call for "
                    f"{share:,}. The file belongs to another checkpoint, or a size is wrong: correct that with --set."
                )
        return {key: flat.reshape(flat.size) for key, flat in checkpoint.tensors.items() if key in found}
