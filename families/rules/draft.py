"""A `Config` in the making, with the fields of its parts addressed by path, such as "attention.heads"."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

from ...canonical.config import Config
from ...canonical.parts.attention import Attention
from ...canonical.parts.base import GROUPS, Op, Part, PartT
from ...canonical.parts.embedding import Embedding, LmHead
from ...canonical.parts.experts import Experts
from ...canonical.parts.layer import Layer
from ...canonical.parts.mlp import Mlp
from ...canonical.parts.norm import Norm
from ...canonical.parts.wiring import Wiring
from ...common.coded import Coded
from ...common.errors import InputError, suggestion

_TOP_LEVEL = ("hidden_size", "context", "layers", "ops", "mixer", "final_norm")


class Draft:
    """Values by path. A path that is not set, or is None, keeps its default, which is Llama's.

    A path is a part's `GROUP` and one of its fields, and may go on into a part that it holds: "experts.router.score".
    A held part starts from the values of its own group, so "attention.qk_norm": True is the model's usual norm.
    Where a field may hold parts of several classes, a class in place of True chooses another than the first.

    "layers" is their count, and "ops" the classes of a layer's ops: by default attention, and then an MLP or experts.
    "mixer" is a class to take the place of that attention.
    Whatever belongs to a layer may be a function of the layer's index.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = {checked_path(path): value for path, value in values.items()}
        self.warnings: list[Coded] = []
        """Where the config leaves room for doubt, or transformers would compute something else."""

    def __setitem__(self, path: str, value: Any) -> None:
        self._values[checked_path(path)] = value

    def __getitem__(self, path: str) -> Any:
        return self._values[checked_path(path)]

    def get(self, path: str, default: Any = None) -> Any:
        return self._values.get(checked_path(path), default)

    def warn_of_transformers(self, message: str) -> None:
        """The config is read otherwise than some release of transformers reads it."""
        self.warnings.append(Coded("transformers-differs", message))

    @property
    def head_dim(self) -> int:
        return int(self.get("attention.head_dim") or self["hidden_size"] // self["attention.heads"])

    def config(self) -> Config:
        outer, layer = self._values_at(0), functools.cache(self._layer)
        may_differ = any(map(_is_by_layer, self._values.values()))
        return Config(
            self["hidden_size"],
            self["context"],
            _build(Embedding, outer),
            tuple(layer(index if may_differ else 0) for index in range(self["layers"])),
            _build(Norm, outer) if outer.get("final_norm", True) else None,
            _build(LmHead, outer),
        )

    def _layer(self, index: int) -> Layer:
        values = self._values_at(index)
        usual = (values.get("mixer", Attention), Experts if values.get("experts.count") else Mlp)
        kinds: tuple[type[Op], ...] = values.get("ops") or usual
        return _build(Wiring, values).layer(*(_build(kind, values) for kind in kinds))

    def _values_at(self, layer: int) -> dict[str, Any]:
        """What is set for one layer, and the defaults that follow from it."""
        values = {path: value(layer) if _is_by_layer(value) else value for path, value in self._values.items()}
        values = {path: value for path, value in values.items() if value is not None}
        defaults = {"mlp.width": 4 * values["hidden_size"], "norm.bias": values.get("norm.kind") == "layer"}
        if heads := values.get("attention.heads"):
            defaults |= {"attention.kv_heads": heads, "attention.head_dim": values["hidden_size"] // heads}
        if values.get("attention.window", 0) >= values["context"]:
            del values["attention.window"]
        return defaults | values


def _is_by_layer(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def _build(kind: type[PartT], values: Mapping[str, Any], own: Mapping[str, Any] | None = None) -> PartT:
    """A part from the values of its group, and its `own` over them."""
    given = {**_below(values, kind.GROUP), **(own or {})}
    fields = {name: value for name, value in given.items() if "." not in name}
    for name, held in _held_parts(kind).items():
        inner = _below(given, name)
        is_required = kind.__dataclass_fields__[name].default is dataclasses.MISSING
        stated = fields.pop(name, is_required or bool(inner))
        if isinstance(stated, Part):
            fields[name] = stated
        elif stated:
            fields[name] = _build(stated if isinstance(stated, type) else held, values, inner)
    try:
        return kind(**fields)
    except TypeError as error:
        raise InputError(f"The family's declaration leaves a path unset: {error}.") from None


def _below(values: Mapping[str, Any], stem: str | None) -> dict[str, Any]:
    prefix = f"{stem}."
    return {path.removeprefix(prefix): value for path, value in values.items() if path.startswith(prefix)}


def _find_held_parts(kind: type[Part]) -> dict[str, type[Part]]:
    """The fields that hold a part, or else None, with the first class that each may hold."""
    hints, held = typing.get_type_hints(kind), {}
    for field in dataclasses.fields(kind):
        hint = hints[field.name]
        first = typing.get_args(hint)[0] if isinstance(hint, types.UnionType) else hint
        if isinstance(first, type) and issubclass(first, Part):
            held[field.name] = first
    return held


_held_parts: Callable[[Any], dict[str, type[Part]]] = functools.cache(_find_held_parts)


@functools.cache
def checked_path(path: str) -> str:
    """The path itself. One that leads to no field is an error, as its value would be lost."""
    group = path.partition(".")[0]
    known = _paths(GROUPS[group], group) if group in GROUPS else [*_TOP_LEVEL, *(f"{each}.*" for each in GROUPS)]
    if path not in known:
        raise InputError(f"A family's declaration has the unknown path {path}. {suggestion(path, known)}")
    return path


def _paths(kind: type[Part], stem: str) -> list[str]:
    inner = (path for name, held in _held_parts(kind).items() for path in _paths(held, f"{stem}.{name}"))
    return [*(f"{stem}.{field.name}" for field in dataclasses.fields(kind)), *inner]


def value_at(config: Config, path: str) -> Any:
    """What `config` holds at a path, going by the first part of that group."""
    group, *names = checked_path(path).split(".")
    if not names:
        return len(config.layers) if group == "layers" else getattr(config, group)
    value: Any = config.wiring if GROUPS[group] is Wiring else config.first(GROUPS[group])
    for name in names:
        value = value and getattr(value, name)
    return value
