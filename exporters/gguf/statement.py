"""What a file says about a model besides its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from ...canonical.config import Config
from ...common.coded import Coded
from ...runtime_formats.gguf.writer import Value
from ...tensors.dtypes import Array

T = TypeVar("T")


@dataclass
class Statement:
    keys: dict[str, Value] = field(default_factory=dict)
    """Without the architecture's name, which starts each of them."""
    tables: dict[str, Array] = field(default_factory=dict)
    """Tensors that follow from the config."""
    caveats: list[str] = field(default_factory=list)

    def warn(self, code: str, message: str) -> None:
        self.caveats.append(Coded(code, message))


Rule = Callable[[Config, Statement], None]
"""Adds to the statement, or raises Misfit."""


class Misfit(Exception):
    """An architecture would compute something else. The message goes on from its name: "has no ..."."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Misfit(otherwise)


def only(values: Iterable[T], what: str) -> T | None:
    """The one value that all layers have, if any has one."""
    distinct = set(values)
    require(len(distinct) < 2, f"has the same {what} in all layers")
    return next(iter(distinct), None)
