"""adapter_config.json: the scale of each module, and the variants that cannot be merged."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ...common.coded import Coded
from ...common.errors import InputError, UnsupportedError, listing
from ...common.fields import Fields, boolean, count, integer, list_of, number, text

T = TypeVar("T")
MERGE_WITH_PEFT = "Merge it with peft's merge_and_unload(), and export the result."
_VARIANT = re.compile(r"use_\w+|\w+_config|layer_replication|alora_invocation_tokens")
_MERGEABLE = {"use_rslora", "use_dora", "eva_config", "runtime_config", "velora_config"}
"""VeLoRA changes only the backward pass."""
_KEEP_THE_BASE = {"true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"}
"""The initialisations known to leave the base weights alone."""


class Settings:
    def __init__(self, fields: Fields) -> None:
        self.fields = fields
        _refuse_variants(fields)

    def scale(self, module: str, rank: int) -> float:
        stated = self._for_module(module, "rank_pattern", "r", count)
        if stated != rank:
            raise InputError(
                f"{self.fields.origin} gives {module} the rank {stated}, but its weights have rank {rank}. "
                "Use the config that was saved with those weights."
            )
        alpha = self._for_module(module, "alpha_pattern", "lora_alpha", number)
        return float(alpha / (rank**0.5 if self.fields.get("use_rslora", boolean, False) else rank))

    def target_parameters(self, module: str) -> list[str]:
        """The names of the parameters of `module` that the config targets, if it has such."""
        targets = self.fields.get("target_parameters", list_of(text), ())
        named = ((target, target.rpartition(".")[2]) for target in targets)
        return list(dict.fromkeys(name for target, name in named if f".{module}.{name}".endswith(f".{target}")))

    def adapts(self, module: str, layer: int) -> bool:
        """Whether peft gives LoRA to this module of a layer, or to its parameters, under this config."""
        layers = self.fields.get("layers_to_transform", list_of(integer), ())
        if (layers and layer not in layers) or self._lists("exclude_modules", module):
            return False
        if any(f"{name}." in f"{module}." for name in self.saved_modules):
            return False
        return self._lists("target_modules", module) or bool(self.target_parameters(module))

    def _lists(self, key: str, module: str) -> bool:
        """peft takes a text for a pattern of whole names, and a list for their endings."""
        pattern = self.fields.raw(key)
        if not isinstance(pattern, str):
            return any(f".{module}".endswith(f".{name}") for name in self.fields.get(key, list_of(text), ()))
        try:
            return re.fullmatch(pattern, module) is not None
        except re.error as error:
            raise InputError(f"{self.fields.origin}: {key} is no valid pattern ({error}). Correct it.") from None

    @property
    def saved_modules(self) -> tuple[str, ...]:
        return self.fields.get("modules_to_save", list_of(text), ())

    def is_from_peft(self, major: int, minor: int) -> bool:
        """Whether that release, or a later one, saved the adapter."""
        stated = re.match(r"(\d{1,9})\.(\d{1,9})", str(self.fields.raw("peft_version")))
        return stated is not None and (int(stated[1]), int(stated[2])) >= (major, minor)

    def warnings(self) -> Iterator[str]:
        patterns = self.fields.section("alpha_pattern")
        zero = ["lora_alpha"] if self.fields.get("lora_alpha", number, None) == 0 else []
        zero += [f"alpha_pattern {key!r}" for key in patterns.values if patterns.get(key, number, None) == 0]
        if zero:
            yield Coded(
                "lora-alpha-zero",
                f"{self.fields.origin} gives 0 for {listing(zero)}, so those low-rank updates change nothing.",
            )

    @property
    def dora(self) -> bool:
        return self.fields.get("use_dora", boolean, False)

    def saves_whole(self, module: str) -> bool:
        """Whether training worked on a copy of the module, which a tied module does not share."""
        return module.endswith(self.saved_modules)

    def token_ids(self, module: str) -> tuple[int, ...]:
        key = "trainable_token_indices"
        if not isinstance(self.fields.raw(key), dict):
            return self.fields.get(key, list_of(integer))
        by_module = self.fields.section(key)
        # A tied head is not listed, and has the ids of its embedding.
        names = [name for name in by_module.values if module.endswith(name)] or [*by_module.values, module]
        return by_module.get(names[0], list_of(integer))

    def _for_module(self, module: str, patterns_key: str, key: str, kind: Callable[[Any], T]) -> T:
        patterns = self.fields.section(patterns_key)
        for pattern in patterns.values:
            try:
                if re.match(rf"(.*\.)?({pattern})$", module):
                    return patterns.get(pattern, kind)
            except re.error as error:
                raise InputError(
                    f"{self.fields.origin}: {pattern!r} in {patterns_key} is no valid pattern ({error}). Correct it."
                ) from None
        return self.fields.get(key, kind) if key in self.fields else kind(8)


def _refuse_variants(fields: Fields) -> None:
    kind = fields.get("peft_type", text)
    if kind.upper() != "LORA":
        raise UnsupportedError(f"{fields.origin} has the peft_type {kind!r}, and --lora takes LORA. {MERGE_WITH_PEFT}")
    start = fields.raw("init_lora_weights")
    if isinstance(start, str) and start.lower() not in _KEEP_THE_BASE:
        raise UnsupportedError(
            f"{fields.origin} has init_lora_weights {start!r}, which may alter the base weights before training, so "
            "the adapter need not fit the original base. Save it with path_initial_model_for_weight_conversion, "
            "or merge it with peft's merge_and_unload() and export the result."
        )
    for key, value in fields.values.items():
        if value and str(value).lower() not in ("false", "0") and _VARIANT.fullmatch(key) and key not in _MERGEABLE:
            raise UnsupportedError(f"{fields.origin} sets {key}, which weightcast cannot merge. {MERGE_WITH_PEFT}")
