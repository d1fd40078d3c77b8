"""All the slots of a checkpoint. Equal layers share theirs, so a mixture of any size takes the memory of one layer."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...canonical.parts.tensor_spec import layer_prefix
from ...tensors.tensor import Tensor
from .slot import Slot


class Group(NamedTuple):
    """The slots of one layer, or of what comes before or after the layers."""

    layer: int | None
    prefix: str
    """What their stored names start with. It is empty outside the layers."""
    slots: Mapping[str, Slot]
    """By the rest of those names. Their specs are named within the layer, and numbered as the first that equals it."""


class Slots(Mapping[str, Slot]):
    """By the checkpoint's names, in the order of the forward pass."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = groups
        self._outside = {name: slot for group in groups if group.layer is None for name, slot in group.slots.items()}
        self._layers = {group.prefix: group for group in groups if group.layer is not None}
        self._prefix_lengths = set(map(len, self._layers))

    def __len__(self) -> int:
        return sum(len(group.slots) for group in self.groups)

    def __iter__(self) -> Iterator[str]:
        return (prefix + rest for _, prefix, slots in self.groups for rest in slots)

    def __contains__(self, name: object) -> bool:
        return name in self._outside or (isinstance(name, str) and self._layer_of(name) is not None)

    def __getitem__(self, name: str) -> Slot:
        if group := self._layer_of(name):
            return group.slots[name.removeprefix(group.prefix)].in_layer(group.layer)
        return self._outside[name]

    def _layer_of(self, name: str) -> Group | None:
        for length in self._prefix_lengths:
            if (group := self._layers.get(name[:length])) and name[length:] in group.slots:
                return group
        return None

    def name_holding(self, canonical_name: str) -> str:
        """For a tensor outside the layers."""
        return next(name for name, slot in self._outside.items() if slot.holds(canonical_name))

    def compared_with(self, names: Collection[str]) -> tuple[list[str], list[str]]:
        """The slots that are not among `names`, and the names that have no slot."""
        missing = [name for name in self if name not in names]
        has_others = len(names) > len(self) - len(missing)
        return missing, [name for name in names if name not in self] if has_others else []

    def without(self, name: str) -> Slots:
        """`name` lies outside the layers."""

        def lessened(group: Group) -> Group:
            return group._replace(slots={other: slot for other, slot in group.slots.items() if other != name})

        return Slots([lessened(group) if group.layer is None else group for group in self.groups])

    def without_base(self, base: str) -> Slots:
        def shortened(group: Group) -> Group:
            if group.layer is not None:
                return group._replace(prefix=group.prefix.removeprefix(base))
            return group._replace(slots={name.removeprefix(base): slot for name, slot in group.slots.items()})

        return Slots(list(map(shortened, self.groups)))

    def write(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Slot, Tensor]]:
        """Each stored tensor, from canonical ones, with its name and its slot as its group has it."""
        for layer, prefix, slots in self.groups:
            canonical_prefix = layer_prefix(layer)
            for rest, slot in slots.items():
                yield prefix + rest, slot, slot.write(tensors, canonical_prefix)
