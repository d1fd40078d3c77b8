"""A checkpoint's tensors, addressed as the parameters of the module that transformers makes of them."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...canonical.checkpoint import WIDE_FLOATS
from ...common.errors import InputError, listing
from ...tensors.compose import concat, split, stack
from ...tensors.dtypes import Array
from ...tensors.tensor import Tensor
from .names import Names, key_of

_PER_EXPERT = {"gate_up_proj": ("gate_proj", "up_proj")}
"""Any other stacked parameter has the name of the one module of each expert that it stacks."""
_ONE_EXPERT = re.compile(
    r"(?P<module>.*experts)\.(?P<expert>\d{1,9})\.(?P<part>(gate|up|gate_up|down)_proj)\.(?P<kind>weight|bias)"
)


class QuantisedError(InputError):
    """An adapter changes a tensor that holds codes."""


class Place(NamedTuple):
    """Where one parameter is stored."""

    names: tuple[str, ...]
    read: Callable[[], Tensor]
    write: Callable[[Tensor], None]

    def rows(self, indices: Array) -> Place:
        """The place of these rows alone, in this order."""

        def write(part: Tensor) -> None:
            whole = self.read()
            order = np.arange(whole.shape[0])
            order[indices] = whole.shape[0] + np.arange(len(indices))
            self.write(concat([whole, part]).take(order))

        return Place(self.names, lambda: self.read().take(indices), write)


class Parameters:
    def __init__(self, tensors: Mapping[str, Tensor], names: Names) -> None:
        self._tensors, self.names = dict(tensors), names
        self._unstacked: dict[str, dict[int, Tensor]] = defaultdict(dict)
        """By the name of a stack, the experts that were written one by one and are not yet in it."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        while self._unstacked:
            stored, written = self._unstacked.popitem()
            old = self._tensors[stored]
            self._tensors[stored] = stack([written.get(expert) or old[expert] for expert in range(old.shape[0])])
        return self._tensors

    def find(self, name: str, rows: int | None = None) -> Place | None:
        """`rows` is the parameter's height, which it takes to find one that is stored as a part of another."""
        place = self.locate(name, rows)
        for stored in place.names if place else ():
            # bitsandbytes may store its codes under the name of a float dtype.
            has_state = any(f"{stored}.quant_state.bitsandbytes__{kind}" in self._tensors for kind in ("nf4", "fp4"))
            if has_state or self._tensors[stored].dtype not in WIDE_FLOATS:
                raise QuantisedError(f"The adapter changes {stored}, which is quantised.")
        return place

    def locate(self, name: str, rows: int | None = None) -> Place | None:
        """As `find`, but the place may hold codes."""
        place = self._whole(name) or self._experts(name) or self._one_expert(name)
        return place or self._part(name, rows) or self._joined(name) or self._joined_stacks(name)

    def stored_name(self, name: str) -> str | None:
        if name in self._tensors:
            return name
        found = self.by_key.get(key_of(name), [])
        if len(found) > 1:
            raise InputError(
                f"The adapter's {name} may mean any of {listing(found)}. Use the base that it was made for."
            )
        return found[0] if found else None

    @cached_property
    def by_key(self) -> dict[str, list[str]]:
        """The stored names, by what they have in common with those in memory."""
        by_key = defaultdict(list)
        for name in self._tensors:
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

    def _one_expert(self, name: str) -> Place | None:
        """An expert's own linear layer, where the checkpoint stacks them all and joins each gate with its up."""
        match = _ONE_EXPERT.fullmatch(key_of(name))
        if not match:
            return None
        gate_up, down = (self.stored_name(f"{match['module']}.{each}") for each in ("gate_up_proj", "down_proj"))
        expert, part = int(match["expert"]), match["part"]
        parameter = "down_proj" if part == "down_proj" else "gate_up_proj"
        stored = self.stored_name(f"{match['module']}.{parameter}{'_bias' * (match['kind'] == 'bias')}")
        if not (gate_up and down and stored):
            return None
        shapes = self._tensors[gate_up].shape, self._tensors[down].shape
        if any(len(shape) != 3 or expert >= shape[0] for shape in shapes):
            return None
        is_transposed = match["kind"] == "weight" and shapes[0][1:] == (shapes[1][2], 2 * shapes[1][1])

        def read() -> Tensor:
            own = self._unstacked.get(stored, {}).get(expert) or self._tensors[stored][expert]
            return own.T if is_transposed else own

        def write(new: Tensor) -> None:
            self._unstacked[stored][expert] = new.T if is_transposed else new

        place = Place((stored,), read, write)
        if part == parameter:
            return place
        gate, up = self.names.gate_and_up_rows(read().shape[0])
        return place.rows(gate if part == "gate_proj" else up)

    def _part(self, name: str, rows: int | None) -> Place | None:
        fused = self.names.fused_in(name)
        whole = self._whole(fused[0]) if fused else None
        if not fused or not whole or not rows:
            return None
        total = whole.read().shape[0]
        start = fused[1](rows, total)
        if not 0 <= start <= total - rows:
            return None
        return whole.rows(start + self.names.order_on_loading(name, rows))

    def _joined(self, name: str) -> Place | None:
        """Some classes join a shared expert's gate with its up, as all do for the routed ones."""
        module = name.removesuffix(".gate_up_proj.weight")
        if not module.endswith(".shared_experts"):
            return None
        gate, up = (self.stored_name(f"{module}.{part}.weight") for part in _PER_EXPERT["gate_up_proj"])
        if not (gate and up and self._tensors[gate].shape == self._tensors[up].shape):
            return None

        def write(joined: Tensor) -> None:
            self.tensors[gate], self.tensors[up] = split(joined, 2)

        return Place((gate, up), lambda: concat([self.tensors[gate], self.tensors[up]]), write)

    def _joined_stacks(self, name: str) -> Place | None:
        """Step stores one stack of gates and one of ups."""
        module = name.removesuffix(".gate_up_proj")
        gate, up = (self.stored_name(f"{module}.{part}") for part in _PER_EXPERT["gate_up_proj"])
        if not (gate and up and self._tensors[gate].shape == self._tensors[up].shape):
            return None
        experts = range(self._tensors[gate].shape[0])

        def read() -> Tensor:
            return stack([concat([self.tensors[gate][expert], self.tensors[up][expert]]) for expert in experts])

        def write(joined: Tensor) -> None:
            halves = zip(*(split(joined[expert], 2) for expert in experts), strict=True)
            self.tensors[gate], self.tensors[up] = map(stack, halves)

        return Place((gate, up), read, write)

    def _set(self, stored: str, tensor: Tensor) -> None:
        self.tensors[stored] = tensor
