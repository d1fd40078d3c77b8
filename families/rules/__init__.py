"""The two-way rules from which a family's config is declared. Each ties keys of config.json to paths of a `Draft`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from ...canonical.config import Config, Experts
from ...common import limits
from ...common.errors import InputError, UnsupportedError, listing
from ...common.fields import Fields, boolean, count, integer, list_of, number, text
from .draft import Draft, value_at

SLIDING, FULL = "sliding_attention", "full_attention"
ALL_BIASES: dict[str, Any] = dict.fromkeys(("attention.qkv_bias", "attention.out_bias", "mlp.bias"), True)
ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu-erf"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_python_tanh", "gelu_fast", "gelu_accurate"), "gelu-tanh"),
    "quick_gelu": "quick-gelu",
    "relu": "relu",
    "relu2": "relu2",
}


class Rule(Protocol):
    """`write` need not check that the config fits the family: the result is read back and compared."""

    def read(self, fields: Fields, draft: Draft) -> None: ...

    def write(self, config: Config) -> Mapping[str, Any]: ...


@dataclass(frozen=True)
class Key:
    """A key whose value stands as it is at `path`. If `optional`, null leaves the path unset."""

    name: str
    path: str
    kind: Callable[[Any], Any] = count
    optional: bool = False

    def read(self, fields: Fields, draft: Draft) -> None:
        optional = self.optional or self.kind is boolean
        draft[self.path] = fields.get(self.name, self.kind, None) if optional else fields.get(self.name, self.kind)
        if self.path == "layers":
            limits.within(f"{fields.origin}: {self.name}", draft["layers"], limits.LAYERS)

    def write(self, config: Config) -> Mapping[str, Any]:
        return {self.name: value_at(config, self.path)}


def flag(name: str, *paths: str) -> tuple[Key, ...]:
    """A key that is true or false, for one path or several."""
    return tuple(Key(name, path, boolean) for path in paths)


@dataclass(frozen=True)
class Activation:
    """`names` maps what the key may say to what it means. The first name for a meaning is the one written."""

    name: str
    names: Mapping[str, str] | None = None

    def read(self, fields: Fields, draft: Draft) -> None:
        names, spelling = self.names or ACTIVATIONS, fields.get(self.name, text)
        if spelling not in names:
            raise UnsupportedError(
                f"{fields.origin}: weightcast does not know the {self.name} {spelling!r}. Known: {listing(names, 20)}."
            )
        draft["mlp.activation"] = names[spelling]

    def write(self, config: Config) -> Mapping[str, Any]:
        names = self.names or ACTIVATIONS
        fitting = (name for name, meaning in names.items() if meaning == config.layers[0].mlp.activation)
        return {self.name: next(fitting, next(iter(names)))}


@dataclass(frozen=True)
class Window:
    """`sliding_window`, on the layers that `layer_types` names, or else on those that `pattern` picks.

    Without a pattern it covers every layer, and only a family that is `listed` looks at `layer_types`.
    """

    pattern: Callable[[Fields, int], bool] | None = None
    listed: bool = False
    switch: str | None = None
    """A key that must be true for the window to count."""

    def read(self, fields: Fields, draft: Draft) -> None:
        size = fields.get("sliding_window", count, None)
        if self.switch is None or fields.get(self.switch, boolean, False):
            sliding = self.sliding_layers(fields, draft["layers"])
            draft["attention.window"] = lambda layer: size if sliding[layer] else None

    def sliding_layers(self, fields: Fields, layers: int) -> list[bool]:
        types = fields.get("layer_types", list_of(text), None) if self.pattern or self.listed else None
        if types is None:
            return [self.pattern is None or self.pattern(fields, layer) for layer in range(layers)]
        if len(types) != layers or not set(types) <= {SLIDING, FULL}:
            raise InputError(
                f"{fields.origin}: layer_types must say {SLIDING} or {FULL} for each of the {layers} layers, but has "
                f"{len(types)} entries of {listing(sorted(set(types)))}. Correct it, or override it with --set."
            )
        return [kind == SLIDING for kind in types]

    def write(self, config: Config) -> Mapping[str, Any]:
        windows = [layer.attention.window for layer in config.layers]
        size = next(filter(None, windows), None)
        values: dict[str, Any] = {"sliding_window": size}
        if self.switch:
            values[self.switch] = size is not None
        elif self.pattern:
            values["sliding_window"] = size or config.context  # transformers builds that mask even if no layer uses it
        if self.pattern or (self.listed and len(set(windows)) > 1):
            values["layer_types"] = [SLIDING if window else FULL for window in windows]
        return values


@dataclass(frozen=True)
class ExpertLayers:
    """Routed experts in every layer. `count` lists the spellings of their number: the first is the one written."""

    count: tuple[str, ...]

    def read(self, fields: Fields, draft: Draft) -> None:
        given = [name for name in self.count if fields.raw(name) is not None]
        total = fields.get((given or self.count)[-1], integer)
        draft["mlp.experts"] = Experts(total, fields.get("num_experts_per_tok", count))

    def write(self, config: Config) -> Mapping[str, Any]:
        experts = next((layer.mlp.experts for layer in config.layers if layer.mlp.experts), Experts(1, 1))
        return {self.count[0]: experts.count, "num_experts_per_tok": experts.active}


class WholeHeads:
    """transformers 5 wants the heads of some families to divide the hidden size, even if they have their own size."""

    def read(self, fields: Fields, draft: Draft) -> None:
        pass

    def write(self, config: Config) -> Mapping[str, Any]:
        if config.hidden_size % config.layers[0].attention.heads:
            raise UnsupportedError("transformers needs a head count that divides the hidden size.")
        return {}


def sizes(hidden: str, layers: str, heads: str, context: str) -> tuple[Key, ...]:
    """The keys that every family has, under the names that it gives them."""
    return (
        Key("vocab_size", "embedding.vocab_size"),
        Key(hidden, "hidden_size"),
        Key(layers, "layers"),
        Key(heads, "attention.heads"),
        Key(context, "context"),
        *flag("tie_word_embeddings", "embedding.tied"),
    )


def epsilon(name: str) -> Key:
    return Key(name, "norm.eps", number)
