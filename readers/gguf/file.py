"""An opened file, as the rules of an architecture see it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from ...common import limits
from ...common.errors import UnsupportedError, damaged
from ...common.fields import Fields, count, integer, list_of, number, text
from ...families.rules import Draft
from ...runtime_formats.gguf.reader import read_gguf
from ...storage.location import Location
from ...tensors.dtypes import F32, Array
from ...tensors.stored import Stored
from .ollama import respell

_NOT_MODELS = {
    "mmproj": "is a multimodal projector, not a language model. Give the model's own file, which lies beside it.",
    "adapter": "is an adapter, not a model. Give its base model as the source, and this file to --lora.",
    "imatrix": "is an importance matrix for llama-quantize, not a model. Give the model's own file.",
}
_MOST_ROPE_PAIRS = 1 << 16


class ModelFile:
    def __init__(self, location: Location, without: Collection[str] = ()) -> None:
        """`without` names keys to do as if it lacked."""
        contents = read_gguf(location)
        self.removed = [key for key in without if contents.keys.pop(key, None) is not None]
        self.location = location
        self.origin, self.tensors = str(location), contents.tensors
        """Without the tables that `take_table` has handed out."""
        self.all_keys = Fields(contents.keys, self.origin)
        kind = self.all_keys.get("general.type", text, "model")
        is_projector = self.all_keys.get("general.architecture", text, None) == "clip"
        if refusal := _NOT_MODELS.get("mmproj" if is_projector else kind):
            raise UnsupportedError(f"{location} {refusal}")
        self.architecture = self.all_keys.get("general.architecture", text)
        respell(self.architecture, contents.keys, self.tensors)
        prefix = f"{self.architecture}."
        own = {
            key.removeprefix(prefix): _plain(value) for key, value in contents.keys.items() if key.startswith(prefix)
        }
        self.keys = Fields(own, self.origin, prefix)
        """The architecture's own."""
        self._endings = {name.split(".", 2)[2] if name.count(".") > 1 else name for name in self.tensors}

    @property
    def blocks(self) -> int:
        blocks = self.keys.get("block_count", count)
        limits.within(f"The layer count of {self.origin}", blocks, limits.LAYERS)
        return blocks

    @property
    def layers(self) -> int:
        """The blocks after these only draft tokens."""
        drafting = self.keys.get("nextn_predict_layers", integer, 0)
        if not 0 <= drafting < self.blocks:
            raise damaged(self.origin, f"{drafting} of its {self.blocks} layers are said to draft tokens")
        return self.blocks - drafting

    def has(self, name: str) -> bool:
        """Whether there is such a tensor, on its own or in any layer."""
        return name in self._endings

    def by_layer(self, key: str, default: int | None = None) -> Callable[[int], int]:
        """A key that has one number for all layers, or a list of them."""
        kind = list_of(integer)
        values = self.keys.get(key, kind) if default is None else self.keys.get(key, kind, (default,))
        if len(values) not in (1, self.layers, self.blocks):
            raise damaged(self.origin, f"{self.keys.prefix}{key} has {len(values)} entries for {self.blocks} layers")
        return lambda layer: values[layer % len(values)]

    def clamps(self, key: str) -> Callable[[int], float | None]:
        """A key with a number for each layer, or one for all, for which 0 means none."""
        values = self.keys.get(key, list_of(number), (0,))
        if len(values) != 1 and len(values) < self.layers:
            raise damaged(self.origin, f"{self.keys.prefix}{key} has {len(values)} entries for {self.blocks} layers")
        return lambda layer: values[layer % len(values)] or None

    def largest(self, key: str, default: int | None = None) -> int:
        return max(map(self.by_layer(key, default), range(self.layers)))

    def switch(self, key: str) -> float | None:
        """A number for which 0 means none."""
        return self.keys.get(key, number, 0) or None

    def take_table(self, name: str) -> Array | None:
        """A small tensor that belongs to the config. It is read as a header is, so that nothing is downloaded."""
        table = self.tensors.pop(name, None)
        if table is None:
            return None
        if not isinstance(table, Stored) or table.dtype != F32 or table.size > _MOST_ROPE_PAIRS:
            raise damaged(self.origin, f"{name} is not a short vector in fp32")
        values = np.frombuffer(table.source.read(table.offset, table.nbytes), F32)
        if not (np.isfinite(values) & (values > 0)).all():
            raise damaged(self.origin, f"{name} holds a value that is not a number above 0")
        return values


Rule = Callable[[ModelFile, Draft], None]


def _plain(value: Any) -> Any:
    """An array becomes a list, with booleans as 0 and 1."""
    return [each + 0 for each in value[: limits.LAYERS + 1].tolist()] if isinstance(value, np.ndarray) else value
