"""Who does a long task that needs nothing from the others, such as rounding a layer: this process, or Ray's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

Task = Callable[[int], None]
"""It is given the threads that it may use. It can be pickled, and leaves its results in files."""


class Workers(NamedTuple):
    at_once: int
    """How many tasks are worth starting before the first has ended."""
    start: Callable[[Task], Callable[[], None]]
    """Returns the function that waits for the task's end."""


def this_process(threads: int) -> Workers:
    return Workers(1, lambda task: functools.partial(task, threads))
