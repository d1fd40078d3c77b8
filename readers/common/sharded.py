"""What the layouts of training code share: numbered files, tensor-parallel parts, and settings that no file holds."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...common.errors import InputError, listing
from ...storage.location import Location
from ...tensors.compose import concat
from ...tensors.dtypes import F64
from ...tensors.tensor import Tensor
from ..base import Overrides
from .checks import differing_blocks

MOST_FILES = 100_000


def guess(overrides: Overrides, key: str, value: object, what: str) -> list[str]:
    """The warning for a guess, unless `--set` has given the value or the object that holds it."""
    if key in overrides or key.partition(".")[0] in overrides:
        return []
    return [f"The checkpoint does not store {what}: assumed {value}. If that is wrong, use --set {key}=VALUE."]


def require_files(folder: Location, names: Iterable[str]) -> Iterator[Location]:
    """The files of these names, or one error that lists all those missing."""
    names, present = list(names), set(folder.names())
    if missing := [name for name in names if name not in present]:
        raise InputError(
            f"{folder} lacks {len(missing)} of the checkpoint's {len(names)} weight files: {listing(missing, 20)}. "
            "Download or copy them into that folder."
        )
    return (folder / name for name in names)


def count_numbered(folder: Location, pattern: re.Pattern[str]) -> int:
    """How many files there must be, if those that `pattern` matches are numbered from 0 by its group."""
    return max((int(match[1]) + 1 for name in folder.names() if (match := pattern.fullmatch(name))), default=0)


def by_name(parts: Mapping[str, Mapping[str, Tensor]]) -> dict[str, list[Tensor]]:
    """Each tensor's slices, in the order of `parts`, which are keyed by file and must all look alike."""
    (first_file, first), *others = parts.items()
    for file, part in others:
        for name in dict.fromkeys([*first, *part]):
            if name not in first or name not in part or first[name].shape != part[name].shape:
                shapes = [list(each[name].shape) if name in each else "absent" for each in (first, part)]
                raise InputError(
                    f"Tensor {name} is {shapes[0]} in {first_file}, but {shapes[1]} in {file}. "
                    "These are not parts of one checkpoint: fetch them again."
                )
    return {name: [part[name] for part in parts.values()] for name in first}


def join(slices: Sequence[Tensor], axis: int) -> Tensor:
    if len(slices[0].shape) <= axis or len(slices[0].shape) > 2:
        raise InputError(f"{slices[0].label} has shape {list(slices[0].shape)}, which no such model has.")
    whole = concat(slices, axis)
    if len(slices) > 1:
        whole.label += f" and {len(slices) - 1} more parts"
    return whole


def matrix(tensors: Mapping[str, Tensor], name: str, origin: object) -> Tensor:
    """A tensor whose shape gives some of the model's sizes."""
    if name not in tensors or len(tensors[name].shape) != 2 or not tensors[name].size:
        raise InputError(f"{origin} holds no matrix {name}. It holds: {listing(tensors)}.")
    return tensors[name]


@dataclass(frozen=True)
class Replicas:
    """A check of the tensors that every part holds whole. Training lets such copies drift apart a little."""

    copies: Sequence[Sequence[Tensor]]

    def __call__(self) -> Iterable[str]:
        drifts = [(self._drift(first, other), other.label) for first, *others in self.copies for other in others]
        largest, label = max(drifts, default=(0.0, ""))
        if not largest:
            return ()
        return [
            f"The parts' copies of norms and other unsplit tensors differ by up to {largest:.2g} ({label}). "
            "Those of the first part are used."
        ]

    @staticmethod
    def _drift(first: Tensor, other: Tensor) -> float:
        largest = 0.0
        for _, ours, theirs in differing_blocks(first, other):
            ours = ours.astype(F64)
            gap = np.abs(ours - theirs.astype(F64))
            largest = max(largest, float(gap.max()))
            if gap.mean() > 0.02 + 0.1 * np.abs(ours).mean():
                raise InputError(
                    f"{other.label} differs by up to {largest:.2g} from {first.label}, which it should repeat. "
                    "These are not parts of one checkpoint: fetch them again."
                )
        return largest
