"""Which matrix gets which scheme."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from ..common.errors import InputError, listing
from ..tensors.dtypes import Array
from ..tensors.tensor import Tensor
from .quantized_tensor import QuantizedTensor
from .schemes import Scheme


class Linear(NamedTuple):
    """A matrix as the target stores it."""

    name: str
    weight: Tensor
    """[out, in], or a stack of such matrices."""
    inputs: Sequence[str] = ()
    """The names under which calibration knows its input: those of the canonical matrices that it holds."""
    fusion_key: Hashable = None
    """The same for the matrices that a consumer joins, and which so share any scale that covers a whole matrix."""
    unit: str = ""
    """The module that a consumer quantises whole or not at all."""
    aliases: Sequence[str] = ()
    """Other names by which users know it."""
    column_order: Array | None = None
    """For each column, which of the canonical matrix's it is, if the target reorders them."""
    is_looked_up: bool = False
    """Whether its rows are also read as embeddings, as those of a tied head are."""

    @property
    def distinct_inputs(self) -> Sequence[str]:
        """One name for each equal run of rows that has an input of its own, as each expert of a stack has.

        The names of such matrices differ in a number, and those of fused ones do not.
        """
        first_by_numbers: dict[tuple[str, ...], str] = {}
        for name in self.inputs:
            first_by_numbers.setdefault(tuple(filter(str.isdigit, name.split("."))), name)
        return list(first_by_numbers.values())

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")


Policy = Callable[[Linear], Scheme | QuantizedTensor | None]
"""A scheme to round to; or the source's quantised matrix, to keep that form; or None to leave it in floats."""


def excluded_units(linears: Sequence[Linear], patterns: Sequence[str]) -> list[str]:
    """The units that --quant-exclude leaves in floats."""
    units = []
    for pattern in patterns:
        found = [each.unit for each in linears if answers_to(each, pattern)]
        if not found:
            examples = [name for each in linears for name in (each.module, *each.aliases)]
            raise InputError(
                f"--quant-exclude {pattern} matches none of the modules that are quantised, which have names such as "
                f"{listing(examples, 2)}. Correct it, or leave it out."
            )
        units += found
    return list(dict.fromkeys(units))


def answers_to(linear: Linear, pattern: str) -> bool:
    """A pattern may name a weight, its module, or any module above that."""
    names = (linear.name, *linear.aliases)
    return any(fnmatch.fnmatchcase(name, form) for name in names for form in (pattern, f"{pattern}.*"))
