"""What the containers share about their files."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ...common import limits
from ...common.errors import InputError, damaged, listing
from ...storage.location import Location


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


def require_ranks(folder: Location, names: Iterable[str]) -> list[Location]:
    """The files or folders of these names, or one error that lists all those missing."""
    names, present = list(names), set(folder.names())
    if missing := [name for name in names if name not in present]:
        raise InputError(
            f"{folder} lacks {len(missing)} of its ranks' {len(names)} files: {listing(missing, 12)}. "
            "Copy them from the machines that wrote them; or, if the save did not finish, use an earlier step."
        )
    return [folder / name for name in names]


def require_one_step(steps: Iterable[tuple[Location, object]]) -> None:
    """`steps` has each file with the step that it states."""
    (first_file, first), *others = steps
    for file, step in others:
        if step != first:
            raise InputError(
                f"{first_file} is of step {first}, but {file} is of step {step}. "
                "These are files of two steps: copy one step's folder again."
            )
