"""What a rule is, and the rules that tie one key to one path."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ...canonical.config import Config
from ...canonical.parts.attention import Attention
from ...canonical.parts.mlp import Mlp
from ...common import limits
from ...common.errors import UnsupportedError, listing
from ...common.fields import Fields, boolean, count, number, text
from .draft import Draft, checked_path, value_at

ALL_BIASES: dict[str, Any] = dict.fromkeys(("attention.qkv_bias", "attention.out_bias", "mlp.bias"), True)
LAYER_NORM_AND_NO_GATE: dict[str, Any] = {"norm.kind": "layer", "mlp.gated": False}
SILU = dict.fromkeys(("silu", "swish"), "silu")
ACTIVATIONS = {
    **SILU,
    **dict.fromkeys(("gelu", "gelu_python"), "gelu-erf"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_python_tanh", "gelu_fast", "gelu_accurate"), "gelu-tanh"),
    "quick_gelu": "quick-gelu",
    "relu": "relu",
    "relu2": "relu2",
}


class Rule(Protocol):
    """Ties keys of config.json to a model. A rule that works in only one direction inherits the other."""

    def read(self, fields: Fields, draft: Draft) -> None:
        return None

    def write(self, config: Config) -> Mapping[str, Any]:
        """It need not check that the config fits the family: the result is read back and compared."""
        return {}


@dataclass(frozen=True)
class Key:
    """A key whose value stands as it is at `path`. If `optional`, null leaves the path unset."""

    name: str
    path: str
    kind: Callable[[Any], Any] = count
    optional: bool = False
    null: Any = None
    """What null means instead, if `optional`."""

    def __post_init__(self) -> None:
        checked_path(self.path)

    def read(self, fields: Fields, draft: Draft) -> None:
        default = [self.null] if self.optional or self.kind is boolean else []
        draft[self.path] = fields.get(self.name, self.kind, *default)
        if self.path == "layers":
            limits.within(f"{fields.origin}: {self.name}", draft["layers"], limits.LAYERS)

    def write(self, config: Config) -> Mapping[str, Any]:
        value = value_at(config, self.path)
        return {self.name: bool(value) if self.kind is boolean else value}


def flag(name: str, *paths: str, null: bool | None = None) -> tuple[Key, ...]:
    """A key that is true or false, for one path or several."""
    return tuple(Key(name, path, boolean, null=null) for path in paths)


@dataclass(frozen=True)
class Switch:
    """A key that is true or false, and sets the paths of `on` or of `off`. The first path tells which a model has."""

    name: str
    on: Mapping[str, Any] = field(default_factory=dict)
    off: Mapping[str, Any] = field(default_factory=dict)

    def read(self, fields: Fields, draft: Draft) -> None:
        for path, value in (self.on if fields.get(self.name, boolean, False) else self.off).items():
            draft[path] = value

    def write(self, config: Config) -> Mapping[str, Any]:
        path, value = next(iter((self.on or self.off).items()))
        found = value_at(config, path)
        matches = bool(found) if value is True else found == value
        return {self.name: matches if self.on else not matches}


@dataclass(frozen=True)
class Written(Rule):
    """A key that says nothing new, but that some consumer needs. `value` may be a function of the config."""

    name: str
    value: Any

    def write(self, config: Config) -> Mapping[str, Any]:
        return {self.name: self.value(config) if callable(self.value) else self.value}


@dataclass(frozen=True)
class Requires:
    """A key that changes the model unless it is absent or has this `value`, which is the only one that is modelled."""

    name: str
    value: Any
    written: bool = False
    also: Sequence[Any] = ()
    """Other values that mean the same."""

    def read(self, fields: Fields, draft: Draft) -> None:
        stated, harmless = fields.raw(self.name), json.dumps(self.value)
        if stated in (None, self.value, *self.also) or str(stated).lower() in (harmless, f"{harmless}.0"):
            return
        key = fields.prefix + self.name
        raise UnsupportedError(
            f"{fields.origin} sets {key} to {json.dumps(stated, default=str)}, which changes the model in a way that "
            f"weightcast cannot carry over. If the model's code ignores that key, add --set {key}={harmless}."
        )

    def write(self, config: Config) -> Mapping[str, Any]:
        return {self.name: self.value} if self.written else {}


@dataclass(frozen=True)
class Activation:
    """`names` maps what the key may say to what it means. The first name for a meaning is the one written."""

    name: str
    names: Mapping[str, str] | None = None

    def read(self, fields: Fields, draft: Draft) -> None:
        names = self.names or ACTIVATIONS
        draft["mlp.activation"] = names[one_of(fields, self.name, names)]

    def write(self, config: Config) -> Mapping[str, Any]:
        names = self.names or ACTIVATIONS
        fitting = (name for name, meaning in names.items() if meaning == config.first(Mlp).activation)
        return {self.name: next(fitting, next(iter(names)))}


class WholeHeads(Rule):
    """transformers 5 wants the heads of some families to divide the hidden size, even if they have their own size."""

    def write(self, config: Config) -> Mapping[str, Any]:
        if config.hidden_size % config.first(Attention).heads:
            raise UnsupportedError("transformers needs a head count that divides the hidden size.")
        return {}


def sizes(hidden: str, layers: str, heads: str, context: str, group: str = "attention") -> tuple[Key, ...]:
    """The keys that every family has, under the names that it gives them. `group` is that of its attention."""
    return (
        Key("vocab_size", "embedding.vocab_size"),
        Key(hidden, "hidden_size"),
        Key(layers, "layers"),
        Key(heads, f"{group}.heads"),
        Key(context, "context"),
        *flag("tie_word_embeddings", "head.tied"),
    )


def epsilon(name: str) -> Key:
    return Key(name, "norm.eps", number)


def one_of(fields: Fields, key: str, known: Collection[str]) -> str:
    """The word that a key holds."""
    if (word := fields.get(key, text)) not in known:
        raise UnsupportedError(
            f"{fields.origin}: weightcast does not know the {key} {word!r}. Known: {listing(known, 20)}."
        )
    return word


def positive(value: Any) -> float:
    if (parsed := number(value)) <= 0:
        raise ValueError("above 0")
    return parsed
