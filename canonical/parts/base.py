"""What every part declares, and how to walk and change a tree of parts."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from ...common.errors import UnsupportedError
from .tensor_spec import TensorSpec

T = TypeVar("T")
PartT = TypeVar("PartT", bound="Part")
TreeT = TypeVar("TreeT", bound="Part")

FEATURES: dict[str, Feature] = {}
"""The features of every part that has been imported, by name."""
GROUPS: dict[str, type[Part]] = {}
"""The parts that a family's declaration can address, by their `GROUP`."""


@dataclass(frozen=True)
class Feature:
    """One way in which a model can differ from a plain Llama. The name is public: users see it, and may `--drop` it.

    With a `field`, a part has the feature when that field is off its default, or with a `value` too, when it has
    that value. With neither, every such part has it. `when` replaces all of these tests.
    """

    name: str
    description: str
    field: str | None = None
    value: str | None = None
    when: Callable[[Any], object] | None = None
    droppable: bool = False
    """Whether the model is still usable with `field` back at its default."""

    def is_in(self, part: Part) -> bool:
        if self.when:
            return bool(self.when(part))
        if self.field is None:
            return True
        found = getattr(part, self.field)
        return bool(found == self.value if self.value else found != part.default_of(self.field))


class Part:
    """The base of the frozen dataclasses that describe a model."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    GROUP: ClassVar[str | None] = None
    """What its paths start with in a family's declaration and in messages, as "attention" in "attention.heads"."""
    FEATURES: ClassVar[tuple[Feature, ...]] = ()
    FREE_FIELDS: ClassVar[tuple[str, ...]] = ()
    """Fields with a default that need no feature, since whoever takes this part takes them at any value."""
    NEEDS_FEATURE: ClassVar[bool] = True
    """False for a part of a plain Llama, and for one that the feature of its holder implies."""
    POSITIVE: ClassVar[tuple[str, ...]] = ()
    """The fields that must be finite and above 0, unless they are None."""

    def __init_subclass__(cls) -> None:
        FEATURES.update((feature.name, feature) for feature in cls.FEATURES)
        if group := vars(cls).get("GROUP"):
            GROUPS[group] = cls

    def all_faults(self) -> Iterator[str]:
        """What is inconsistent in this part, and in those that it holds. A fault may make later checks fail."""
        for part in self.walk():
            for name in part.POSITIVE:
                if (value := getattr(part, name)) is not None and not 0 < value < math.inf:
                    yield f"{part.GROUP or type(part).__name__}.{name} is {value}, but must be a number above 0"
            yield from part.faults()

    def faults(self) -> Iterable[str]:
        """What is inconsistent in this part itself, given that its `POSITIVE` fields are sound."""
        return ()

    def default_of(self, field: str) -> Any:
        return self.__dataclass_fields__[field].default

    def values(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def walk(self) -> Iterator[Part]:
        """This part and all that it holds, the outermost first. Equal layers come once."""
        yield self
        yield from self._descendants

    @functools.cached_property
    def _descendants(self) -> list[Part]:
        found: list[Part] = [self]
        for part in found:  # The list grows as it is read.
            for value in part.values().values():
                held = distinct(value) if isinstance(value, tuple) else [value]
                found += (each for each in held if isinstance(each, Part))
        return found[1:]

    def find_all(self, kind: type[PartT]) -> Iterator[PartT]:
        return (part for part in self.walk() if isinstance(part, kind))

    def find(self, kind: type[PartT]) -> PartT | None:
        return next(self.find_all(kind), None)

    def first(self, kind: type[PartT]) -> PartT:
        """The outermost part of this kind. For code that needs there to be one."""
        if (part := self.find(kind)) is None:
            raise UnsupportedError(f"This model has no part of the kind {kind.__name__}.")
        return part

    def map(self: TreeT, kind: type[PartT], change: Callable[[PartT], PartT]) -> TreeT:
        """A copy with `change` applied to every part of this kind, however deep."""

        def mapped(value: Any) -> Any:
            if isinstance(value, tuple):
                results = {id(each): mapped(each) for each in distinct(value)}
                return tuple(results[id(each)] for each in value)
            return value.map(kind, change) if isinstance(value, Part) else value

        changed: Any = dataclasses.replace(self, **{name: mapped(value) for name, value in self.values().items()})
        result: TreeT = change(changed) if isinstance(self, kind) else changed  # type: ignore[assignment]
        return result


class Op(Part):
    """What a sublayer computes."""

    NAME: ClassVar[str]
    """What the names of its tensors start with, after the layer's number."""
    MIXES_TOKENS: ClassVar[bool]
    """Whether it looks at earlier tokens, as attention does, or at one token alone, as an MLP does."""
    READS_ALL_STREAMS: ClassVar[bool] = False
    """Whether, in a model with several residual streams, it takes them end to end and gives something for each."""

    @property
    def takes_input_norm(self) -> bool:
        """False if it reads the residual stream as it is, in a model whose other ops have a norm before them."""
        return True

    def tensors(self, name: str, hidden_size: int) -> Iterable[TensorSpec]:
        raise NotImplementedError


def distinct(items: Iterable[T]) -> list[T]:
    """Each object once. A `Config` makes equal layers one object, and identity is far quicker to test than equality."""
    return list({id(each): each for each in items}.values())
