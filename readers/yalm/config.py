"""The model that a file's metadata describes."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from typing import Any

from ...canonical.config import Activation, Attention, Config, Embedding, Experts, Layer, Mlp, Norm
from ...canonical.features import FEATURES, features_of
from ...canonical.rope import Rope
from ...common import limits
from ...common.errors import InputError, UnsupportedError, listing, suggestion
from ...common.fields import Fields, boolean, count, integer, list_of, number, text
from ...runtime_formats.text import parse_json
from ..common.checks import AGAIN

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu": "gelu-tanh"}
_SCALARS: dict[Any, Callable[[Any], Any]] = {int: integer, float: number, bool: boolean}


def embedded_json(metadata: Fields, key: str) -> Any:
    return parse_json(metadata.get(key, text).encode(errors="replace"), f"The key {key} of {metadata.origin}")


def read_upstream_config(metadata: Fields, tied: bool) -> Config:
    activation, norm = metadata.get("act_type", text), metadata.get("norm_type", text)
    if activation not in _ACTIVATIONS or norm != "rmsnorm":
        raise InputError(f"{metadata.origin}: yalm has no act_type {activation} with norm_type {norm}. {AGAIN}")
    attention = Attention(
        metadata.get("n_heads", count),
        metadata.get("n_kv_heads", count),
        metadata.get("head_dim", count),
        Rope(metadata.get("rope_theta", number), metadata.get("rotary_dim", count)),
        qkv_clip=metadata.get("qkv_clip", number, None),
    )
    mlp = Mlp(metadata.get("hidden_dim", count), _ACTIVATIONS[activation])
    if experts := metadata.get("n_experts", integer, 0):
        mlp = dataclasses.replace(mlp, experts=Experts(experts, metadata.get("n_experts_active", count)))
    layers = metadata.get("n_layers", count)
    limits.within(f"The layer count of {metadata.origin}", layers, limits.LAYERS)
    return Config(
        metadata.get("dim", count),
        metadata.get("max_seq_len", count),
        Embedding(metadata.get("vocab_size", count), tied),
        Norm(eps=metadata.get("norm_eps", number)),
        (Layer(attention, mlp),) * layers,
    )


def read_extended_config(metadata: Fields) -> Config:
    version = metadata.get("ext_version", text)
    declared = Fields({"ext_features": embedded_json(metadata, "ext_features")}, metadata.origin)
    features = set(declared.get("ext_features", list_of(text)))
    if version != "1" or not features <= FEATURES.keys():
        unknown = f"version {version}" if version != "1" else listing(sorted(features - FEATURES.keys()))
        raise UnsupportedError(f"{metadata.origin} needs {unknown} of the extended profile. Upgrade weightcast.")
    config: Config = _parse(Config, embedded_json(metadata, "ext_config"), metadata.origin, "ext_config")
    if differing := features ^ set(features_of(config)):
        raise InputError(f"{metadata.origin}: ext_features and ext_config disagree on {listing(differing)}. {AGAIN}")
    return config


def _parse(kind: Any, value: Any, origin: str, path: str) -> Any:
    """`value` as the type `kind`. The keys of ext_config are the fields of `Config`, and every one must be there."""
    form, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind in _SCALARS:
        return Fields({path: value}, origin).get(path, _SCALARS[kind])
    if form is typing.Literal:
        if value not in arguments:
            raise InputError(f"{origin}: {path} cannot be {value!r:.60}. {suggestion(str(value), arguments)}")
        return value
    if form is tuple:
        if not isinstance(value, list):
            raise InputError(f"{origin}: {path} must be a list. {AGAIN}")
        return tuple(_parse(arguments[0], item, origin, f"{path}.{index}") for index, item in enumerate(value))
    if form in (types.UnionType, typing.Union):
        return None if value is None else _parse_one_of(arguments[:-1], value, origin, path)
    hints, values = _fields_of(kind), Fields(value, origin, f"{path}.").values
    if wrong := sorted(hints.keys() ^ values.keys()):
        fault = "lacks the" if wrong[0] in hints else "has the unknown"
        raise InputError(f"{origin}: {path} {fault} key {wrong[0]}. {AGAIN}")
    return kind(**{key: _parse(hint, values[key], origin, f"{path}.{key}") for key, hint in hints.items()})


def _parse_one_of(kinds: tuple[Any, ...], value: Any, origin: str, path: str) -> Any:
    if len(kinds) == 1:
        return _parse(kinds[0], value, origin, path)
    by_name, values = {kind.kind: kind for kind in kinds}, dict(Fields(value, origin, f"{path}.").values)
    name = str(values.pop("kind", None))
    if name not in by_name:
        raise InputError(f"{origin}: {path}.kind cannot be {name}. {suggestion(name, by_name)}")
    return _parse(by_name[name], values, origin, path)


@functools.cache
def _fields_of(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}
