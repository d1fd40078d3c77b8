"""Which of the table's kinds of model a folder holds."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import filterfalse
from typing import Any

from ....common.errors import InputError
from ....common.fields import Fields
from ....families import family_for
from ....runtime_formats.quantized.form import FLOATS
from ....tensors.tensor import Tensor
from ...serving.table import K_EXAONE, QUANTISED
from .linears import USUAL_STACKS, experts_module, is_in_a_stack

_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")
_WHATEVER_THE_NAMES = {"phi3": "fused", "exaone_moe": K_EXAONE, "dbrx": "other-stacks"}
_BY_MODEL_TYPE = {
    "gpt_oss": "gpt-oss",
    "llama4": "llama4",
    **dict.fromkeys(("granitemoe", "gemma4", "step3p"), "stacks"),
}
"""The kind of a model with experts, by the start of its model_type."""


def with_one_expert(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without a layer's later experts, which are nearly all of a mixture's tensors and tell nothing more."""
    return {name: tensors[name] for name in filterfalse(_LATER_EXPERT.search, tensors)}


def kinds_of(config: Mapping[str, Any], names: Collection[str]) -> tuple[str, ...]:
    """`names` are those of the folder's tensors."""
    kinds = []
    model_type = str(config.get("model_type"))
    if model_type in _WHATEVER_THE_NAMES:
        kinds.append(_WHATEVER_THE_NAMES[model_type])
    if any(".kv_b_proj." in name for name in names):
        kinds.append("latent")
    if any(name.endswith(".A_log") for name in names):
        kinds.append("recurrent")
    if expert := next(filter(experts_module, names), None):
        known = (kind for start, kind in _BY_MODEL_TYPE.items() if model_type.startswith(start))
        kinds.append(next(known, None) or _kind_of_experts(expert, names, config))
    return tuple(dict.fromkeys(kinds)) or ("dense",)


def _kind_of_experts(example: str, names: Collection[str], config: Mapping[str, Any]) -> str:
    """`example` names one tensor of a layer's experts."""
    module = f"{experts_module(example)}."
    within = {name.removeprefix(module) for name in names if name.startswith(module)}
    if not is_in_a_stack(example) or _has_names_for_experts(config):
        has_gate = any("gate" in name or ".w3." in name for name in within)
        return "experts" if has_gate else "ungated"
    return "stacks" if within == set(USUAL_STACKS) else "other-stacks"


def experts_stored(quantised: Iterable[str], floats: Iterable[str] = ()) -> list[str]:
    """The ways in which experts are stored, from the names of tensors. No engine minds a stack of floats."""
    ways = []
    if any(map(experts_module, quantised)):
        ways.append(QUANTISED)
    if any(experts_module(name) and not is_in_a_stack(name) for name in floats):
        ways.append(FLOATS)
    return ways


def _has_names_for_experts(config: Mapping[str, Any]) -> bool:
    """Whether the model's family is also known with a module for each expert's matrix."""
    with suppress(InputError):
        namings = family_for(Fields(config, "The config")).namings
        return any("{expert}" in name for naming in namings for name in naming.modules.values())
    return False
