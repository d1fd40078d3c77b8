"""A checkpoint's tensors, addressed as the parameters of the module that transformers makes of them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

from ...canonical.checkpoint import WIDE_FLOATS
from ...common.errors import InputError, listing
from ...tensors.compose import concat, split, stack
from ...tensors.tensor import Tensor
from .names import Names, key_of

_PER_EXPERT = {"gate_up_proj": ("gate_proj", "up_proj")}
"""Any other stacked parameter has the name of the one module of each expert that it stacks."""


class QuantisedError(InputError):
    """An adapter changes a tensor that holds codes."""


class Place(NamedTuple):
    """Where one parameter is stored."""

    names: tuple[str, ...]
    read: Callable[[], Tensor]
    write: Callable[[Tensor], None]


class Parameters:
    def __init__(self, tensors: Mapping[str, Tensor], names: Names) -> None:
        self.tensors, self.names = dict(tensors), names

    def find(self, name: str, rows: int | None = None) -> Place | None:
        """`rows` is the parameter's height, which it takes to find one that is stored as a part of another."""
        place = self._whole(name) or self._experts(name) or self._part(name, rows)
        for stored in place.names if place else ():
            if self.tensors[stored].dtype not in WIDE_FLOATS:
                raise QuantisedError(f"The adapter changes {stored}, which is quantised.")
        return place

    def stored_name(self, name: str) -> str | None:
        if name in self.tensors:
            return name
        found = self._by_key.get(key_of(name), [])
        if len(found) > 1:
            raise InputError(
                f"The adapter's {name} may mean any of {listing(found)}. Use the base that it was made for."
            )
        return found[0] if found else None

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        by_key = defaultdict(list)
        for name in self.tensors:
            by_key[self.names.key_of_stored(name)].append(name)
        return by_key

    def _whole(self, name: str) -> Place | None:
        stored = self.stored_name(name)
        if stored is None:
            return None

        def turned(tensor: Tensor) -> Tensor:
            return tensor.T if self.names.is_transposed_on_loading(stored) else tensor

        return Place((stored,), lambda: turned(self.tensors[stored]), lambda new: self._set(stored, turned(new)))

    def _experts(self, name: str) -> Place | None:
        """transformers 5 stacks the experts' matrices, and joins each gate with its up."""
        module, _, parameter = name.rpartition(".")
        parts, experts = _PER_EXPERT.get(parameter, (parameter,)), []
        for expert in itertools.count():
            found = [stored for part in parts if (stored := self.stored_name(f"{module}.{expert}.{part}.weight"))]
            if len(found) < len(parts):
                break
            experts.append(found)

        def read() -> Tensor:
            matrices = [[self.tensors[stored] for stored in names] for names in experts]
            if len({tensor.shape for each in matrices for tensor in each}) > 1:
                raise InputError(f"The experts of {module} differ in shape, so no adapter can have stacked them.")
            return stack([concat(each) for each in matrices])

        def write(stacked: Tensor) -> None:
            for expert, names in enumerate(experts):
                self.tensors.update(zip(names, split(stacked[expert], len(names)), strict=True))

        return Place(tuple(itertools.chain(*experts)), read, write) if experts else None

    def _part(self, name: str, rows: int | None) -> Place | None:
        fused = self.names.fused_in(name)
        stored = self.stored_name(fused[0]) if fused else None
        if not fused or not stored or not rows:
            return None
        total = self.tensors[stored].shape[0]
        start = fused[1](rows, total)
        if not 0 <= start <= total - rows:
            return None

        def write(part: Tensor) -> None:
            whole = self.tensors[stored]
            self._set(stored, concat([each for each in (whole[:start], part, whole[start + rows :]) if each.size]))

        return Place((stored,), lambda: self.tensors[stored][start : start + rows], write)

    def _set(self, stored: str, tensor: Tensor) -> None:
        self.tensors[stored] = tensor
