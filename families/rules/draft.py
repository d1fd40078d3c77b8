"""A `Config` in the making, with its fields addressed by path, such as "attention.heads"."""

from __future__ import annotations

from typing import Any

from ...canonical.config import Attention, Config, Embedding, Layer, Mlp, Norm


class Draft(dict[str, Any]):
    """Values by path. One under "attention." or "mlp." may be a function of the layer's index.

    The path "layers" holds their count. A path that is not set keeps the default of `Config`, which is Llama's.
    """

    @property
    def head_dim(self) -> int:
        return int(self.get("attention.head_dim") or self["hidden_size"] // self["attention.heads"])

    @property
    def width(self) -> Any:
        return self.get("mlp.width") or 4 * self["hidden_size"]

    def config(self) -> Config:
        return Config(
            self["hidden_size"],
            self["context"],
            Embedding(**self._group("embedding")),
            Norm(**self._group("norm")),
            tuple(map(self._layer, range(self["layers"]))),
        )

    def _layer(self, index: int) -> Layer:
        attention = {"kv_heads": self["attention.heads"], "head_dim": self.head_dim} | self._group("attention", index)
        if attention.get("window", 0) >= self["context"]:
            del attention["window"]
        return Layer(Attention(**attention), Mlp(**{"width": self.width} | self._group("mlp", index)))

    def _group(self, group: str, layer: int = 0) -> dict[str, Any]:
        values = {path.partition(".")[2]: value for path, value in self.items() if path.startswith(f"{group}.")}
        values = {name: value(layer) if callable(value) else value for name, value in values.items()}
        return {name: value for name, value in values.items() if value is not None}


def value_at(config: Config, path: str) -> Any:
    """What `config` holds at a path of `Draft`, going by its first layer."""
    group, _, name = path.partition(".")
    if not name:
        return len(config.layers) if group == "layers" else getattr(config, group)
    return getattr(getattr(config.layers[0] if group in ("attention", "mlp") else config, group), name)
