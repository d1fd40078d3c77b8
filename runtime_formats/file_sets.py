"""A checkpoint in several files: finding them all, and telling that they belong together."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from ..common import limits
from ..common.errors import InputError, damaged, listing
from ..storage.location import Location
from ..tensors.dtypes import FLOATS
from ..tensors.tensor import Tensor

_SAMPLE = 256
_Groups = list[tuple[list[str], bool]]
"""Ranks that are alike so far, and whether any of their values vary."""


@contextmanager
def reading(name: object) -> Iterator[None]:
    """For code that takes apart a trainer's unpickled objects, where any field may be absent or of another type."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        raise damaged(name, "its fields are not those that its trainer writes") from None


def matching(folder: Location, pattern: re.Pattern[str]) -> list[re.Match[str]]:
    return [match for name in folder.names() if (match := pattern.fullmatch(name))]


def ranks(count: int, where: object) -> range:
    limits.within(f"The rank count of {where}", count, limits.RANKS)
    return range(count)


def count_numbered(folder: Location, pattern: re.Pattern[str]) -> int:
    """How many files there must be, if those that `pattern` matches are numbered from 0 by its group."""
    return max((int(match[1]) + 1 for match in matching(folder, pattern)), default=0)


def require_files(folder: Location, names: Iterable[str]) -> list[Location]:
    """The files or folders of these names, or one error that lists all those missing."""
    names, present = list(names), set(folder.names())
    if missing := [name for name in names if name not in present]:
        raise InputError(
            f"{folder} lacks {len(missing)} of the checkpoint's {len(names)} weight files: {listing(missing, 20)}. "
            "Download them, or copy them from the machines that wrote them. "
            "If a run's save did not finish, use an earlier step."
        )
    return [folder / name for name in names]


def all_tensors(
    files: Iterable[Location], read: Callable[[Location], Mapping[str, Tensor]], advice: str
) -> dict[str, Tensor]:
    """The tensors of files that each hold some of them, whole. One that is stored twice is refused."""
    tensors: dict[str, Tensor] = {}
    for file in files:
        held = read(file)
        if twice := held.keys() & tensors.keys():
            raise InputError(f"{tensors[min(twice)].label} is also in {file.name}. {advice}")
        tensors |= held
    return tensors


def require_one_step(steps: Iterable[tuple[Location, object]]) -> None:
    """`steps` has each file with the step that it states."""
    (first_file, first), *others = steps
    for file, step in others:
        if step != first:
            raise InputError(
                f"{first_file} is of step {first}, but {file} is of step {step}. "
                "These are files of two steps: copy one step's folder again."
            )


def refuse_repeated_rank(by_file: Mapping[str, Iterable[Tensor]]) -> None:
    """Refuse a second copy of one rank's file in another's place, which no name or shape shows.

    `by_file` has each file's tensors, of which at least some are that rank's own. It reads a few values of one tensor
    after another, until all ranks differ. Constant values prove nothing.
    """
    samples = {file: itertools.chain.from_iterable(map(_samples, tensors)) for file, tensors in by_file.items()}
    waiting: _Groups = [(list(by_file), False)]
    while waiting:
        files, vary = waiting.pop()
        if len(files) < 2:
            continue
        alike = defaultdict(list)
        for file in files:
            alike[next(samples[file], None)].append(file)
        if len(ended := alike.pop(None, [])) > 1 and vary:
            raise InputError(
                f"{ended[0]} and {ended[1]} hold the same values, so one rank's file is there twice, and another's is "
                "lost. Copy each rank's own file again."
            )
        waiting += [(group, vary or len(set(sample)) > 1) for sample, group in alike.items() if sample]


def _samples(tensor: Tensor) -> Iterator[tuple[float, ...]]:
    """From its start, its middle and its end."""
    if not tensor.size or tensor.dtype not in FLOATS:
        return
    width = min(tensor.columns, _SAMPLE)
    height = min(tensor.rows, _SAMPLE // width)
    for row in sorted({0, (tensor.rows - height) // 2, tensor.rows - height}):
        out = np.empty((height, width), tensor.dtype)
        tensor.read_into(out, row)
        yield tuple(out.ravel().tolist())
