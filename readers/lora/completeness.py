"""Whether an adapter holds all that its config says was trained. peft fills a gap with LoRA that does nothing."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from ...common.coded import Coded
from ...common.errors import InputError, listing
from ...runtime_formats.checks import is_zero
from .adapter import Adapter
from .names import key_of
from .places import Parameters

_IN_A_LAYER = re.compile(r"(?P<stack>(?:.*?\.)??)(?P<layer>\d{1,9})\.(?P<rest>.+)")
_START_AT_ZERO = ("b", "embedding_a")


def refuse_incomplete(parameters: Parameters, adapter: Adapter, shared: Collection[str]) -> None:
    """`shared` are stored tensors that the adapter may hold under another's name, as a tied head."""
    origin = adapter.settings.fields.origin
    if missing := sorted(_missing_updates(parameters, adapter)):
        layers = listing(dict.fromkeys(str(layer) for layer, _ in missing), 16)
        raise InputError(
            f"The adapter {adapter.where} lacks weights for the layers {layers}, which {origin} adapts: "
            f"{listing(module for _, module in missing)}. Save the whole adapter again, or use its own base. "
            "If those are to stay as they are, say so in that file, with layers_to_transform or exclude_modules."
        )
    stored = [f".{name}" for name in parameters.tensors if name not in shared]
    for saved in adapter.settings.saved_modules:
        is_held = any(f"{saved}." in f"{module}." for module in adapter.changes)
        if not is_held and any(f".{saved}." in name for name in stored):
            raise InputError(
                f"The adapter {adapter.where} lacks {saved}, which {origin} has in modules_to_save. "
                "Save the whole adapter again. If the base's is to stay, take it off that list."
            )


def _missing_updates(parameters: Parameters, adapter: Adapter) -> Iterator[tuple[int, str]]:
    """Each module with its layer.

    The base's names may not be those that peft saw, so names are made from the adapter's own: only stacks of layers
    in which it changes something are looked at.
    """
    wanted: dict[str, dict[str, int | None]] = {}
    for module, change in adapter.changes.items():
        if "a" in change.tensors and (match := _IN_A_LAYER.fullmatch(module.removesuffix(".base_layer"))):
            wanted.setdefault(match["stack"], {})[match["rest"]] = change.rows
    for stack, modules in wanted.items():
        layers, linears = _stored_in(parameters, stack)
        for layer in layers:
            for rest, rows in (dict.fromkeys(linears) | modules).items():
                module = f"{stack}{layer}.{rest}"
                if module not in adapter.changes and _is_due(parameters, adapter, module, layer, rows):
                    yield layer, module


def _stored_in(parameters: Parameters, stack: str) -> tuple[set[int], set[str]]:
    """A stack's layers, and their linear modules. Those of a mixture are left out: they may be loaded as others."""
    layers, linears, start = set(), set(), key_of(stack)
    for key, names in parameters.by_key.items():
        match = _IN_A_LAYER.fullmatch(key)
        if match and match["stack"] == start:
            layers.add(int(match["layer"]))
            module, _, kind = match["rest"].rpartition(".")
            is_matrix = kind == "weight" and len(parameters.tensors[names[0]].shape) == 2
            if is_matrix and not re.search(r"experts|router|gate$", module):
                linears.add(module)
    return layers, linears


def _is_due(parameters: Parameters, adapter: Adapter, module: str, layer: int, rows: int | None) -> bool:
    if not (adapter.settings.adapts(module, layer) and parameters.names.is_loaded(layer, module)):
        return False
    names = adapter.settings.target_parameters(module) or ["weight"]
    return any(parameters.locate(f"{module}.{name}", rows) for name in names)


def check_trained(adapter: Adapter) -> Iterator[str]:
    """Warn of an adapter as peft makes it before training. It reads only up to the first trained update."""
    held = (change.tensors for change in adapter.changes.values())
    factors = [tensors[role] for tensors in held for role in _START_AT_ZERO if role in tensors]
    if factors and all(map(is_zero, factors)):
        yield Coded(
            "lora-alpha-zero",
            f"Each low-rank update of {adapter.where} has a factor of zeros, as before training, "
            "so they change nothing.",
        )
