"""llama.cpp's named mixes: the type that `llama-quantize` gives each matrix of a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...quantization.packing.ggml import BY_GRID
from ...quantization.schemes import SCHEMES, Scheme


class Traits(NamedTuple):
    """What a mix asks about the whole model."""

    layers: int
    experts: int
    heads_per_kv_head: int
    is_falcon: bool
    is_70b: bool
    has_importance: bool


class Place(NamedTuple):
    """A matrix is number `rank` of the `total` that have its role."""

    rank: int
    total: int
    model: Traits


Condition = Callable[[Place], bool]
Exceptions = Sequence[tuple[str, Condition]]
"""Types with their conditions. The first whose condition holds is taken."""


class Mix(NamedTuple):
    file_type: int
    """Its number under `general.file_type`."""
    base: str
    value: Exceptions = ()
    down: Exceptions = ()
    attention_output: Exceptions = ()
    head: str = "q6_k"
    experts: str | None = None


def _always(place: Place) -> bool:
    return True


def _first(number: int) -> Condition:
    return lambda place: place.rank < number


def _first_eighth(place: Place) -> bool:
    return place.rank < place.total // 8


def _first_sixteenth(place: Place) -> bool:
    return place.rank < place.total // 16


def _favoured(place: Place) -> bool:
    """The first and the last eighth, and every third between them."""
    is_in_last_eighth = place.rank >= 7 * place.total // 8
    return _first_eighth(place) or is_in_last_eighth or (place.rank - place.total // 8) % 3 == 2


def _few_kv_heads(place: Place) -> bool:
    return place.model.heads_per_kv_head >= 4


def _eight_experts(place: Place) -> bool:
    return place.model.experts == 8


def _early_with_importance(place: Place) -> bool:
    return _first_eighth(place) and place.model.has_importance


def _early_without_importance(place: Place) -> bool:
    return _first_eighth(place) and not place.model.has_importance


_MIXTRAL = ("q5_k", _eight_experts)

MIXES = {
    "q2_k": Mix(
        10, "q2_k", [("q4_k", _few_kv_heads), ("q3_k", _always)], [("q3_k", _always)], [_MIXTRAL, ("q3_k", _always)]
    ),
    "q3_k_s": Mix(11, "q3_k", attention_output=[_MIXTRAL]),
    "q3_k_m": Mix(
        12,
        "q3_k",
        value=[("q5_k", _first(2)), ("q4_k", _always)],
        down=[("q5_k", _first_sixteenth), ("q4_k", _always)],
        attention_output=[_MIXTRAL, ("q4_k", _always)],
    ),
    "q3_k_l": Mix(13, "q3_k", [("q5_k", _always)], [("q5_k", _always)], [("q3_k", _eight_experts), ("q5_k", _always)]),
    "iq4_xs": Mix(30, "iq4_xs", [("q5_k", _few_kv_heads)], [("q5_k", _early_without_importance)], [_MIXTRAL]),
    "iq4_nl": Mix(25, "iq4_nl", [("q5_k", _few_kv_heads)], [("q5_k", _early_without_importance)], [_MIXTRAL]),
    "q4_k_s": Mix(14, "q4_k", [("q5_k", _first(4))], [("q5_k", _first_eighth)], [_MIXTRAL]),
    "q4_k_m": Mix(15, "q4_k", [("q6_k", _favoured)], [("q6_k", _favoured)], [_MIXTRAL]),
    "q5_k_s": Mix(16, "q5_k"),
    "q5_k_m": Mix(17, "q5_k", [("q6_k", _favoured)], [("q6_k", _favoured)]),
    "q6_k": Mix(18, "q6_k"),
    "q4_0": Mix(2, "q4_0", down=[("q4_1", _early_with_importance)]),
    "q4_1": Mix(3, "q4_1"),
    "q5_0": Mix(8, "q5_0", down=[("q5_1", _early_with_importance)]),
    "q5_1": Mix(9, "q5_1"),
    "q8_0": Mix(7, "q8_0", head="q8_0"),
    "mxfp4_moe": Mix(38, "q8_0", head="q8_0", experts="mxfp4"),
}
OTHER_NAMES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m", "mxfp4": "mxfp4_moe"}

_FLOAT_FILE_TYPES = {"fp32": 0, "fp16": 1, "bf16": 32}
_FALCON_DOWN: dict[str, Exceptions] = {
    "q3_k_m": [("q5_k", _first_sixteenth), ("q4_k", _favoured)],
    "q3_k_l": [("q4_k", _always)],
    "q4_k_s": [],
    "q4_k_m": [("q6_k", _first_sixteenth), ("q5_k", _favoured)],
}
_FALCON_ATTENTION_OUTPUT: dict[str, Exceptions] = {"q3_k_l": [("q4_k", _always)]}
_FOR_ODD_ROWS = {"q2_k": "q4_0", "q3_k": "q4_0", "iq4_xs": "iq4_nl", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
"""In blocks of 32, for rows that are no multiple of 256."""
_ROLES = {
    **dict.fromkeys(("attn_v", "attn_qkv"), "value"),
    **dict.fromkeys(("ffn_down", "ffn_down_exps", "ffn_down_shexp"), "down"),
    **dict.fromkeys(("token_embd", "per_layer_token_embd"), "embedding"),
    "attn_k": "key",
    "attn_output": "attention_output",
    "output": "head",
    "per_layer_model_proj": "floats",
}


def traits_of(architecture: str, keys: Mapping[str, Any], has_importance: bool) -> Traits:
    """From an architecture's keys. Where they are given for each layer, the first layer counts."""
    heads = int(np.ravel(keys["attention.head_count"])[0])
    kv_heads = int(np.ravel(keys.get("attention.head_count_kv", heads))[0])
    layers = keys["block_count"]
    experts = keys.get("expert_count", 0)
    has_a_70b = architecture in ("qwen2", "olmo") or (architecture == "llama" and heads != kv_heads)
    heads_per_kv_head = heads // kv_heads if kv_heads else 0
    is_70b = has_a_70b and layers == 80
    return Traits(layers, experts, heads_per_kv_head, architecture == "falcon", is_70b, has_importance)


def types_in_mix(name: str, columns: Mapping[str, int], model: Traits) -> dict[str, Scheme | None]:
    """The type of each matrix, given the length of their rows in the order of the layers. None stands for floats."""
    mix = _mix_for(name, model)
    roles = {matrix: _ROLES.get(matrix.split(".")[-2], "other") for matrix in columns}
    if "head" not in roles.values():
        roles |= {matrix: "head" for matrix, role in roles.items() if role == "embedding"}
    counts = Counter(roles.values())
    seen: Counter[str] = Counter()
    types = {}
    for matrix, role in roles.items():
        place = Place(seen[role], counts[role], model)
        seen[role] += 1
        if role == "down":  # These are counted by layer only in a mixture, though a hybrid may have fewer than layers.
            rank = int(matrix.split(".")[1]) if model.experts > 1 else place.rank
            place = Place(rank, model.layers, model)
        wanted = mix.experts if mix.experts and "_exps." in matrix else _wanted(mix, role, place)
        types[matrix] = None if role == "floats" else _fitting(wanted, columns[matrix])
    return types


def _mix_for(name: str, model: Traits) -> Mix:
    mix = MIXES[name]
    if not model.is_falcon:
        return mix
    attention_output = _FALCON_ATTENTION_OUTPUT.get(name, ())
    return mix._replace(down=_FALCON_DOWN.get(name, mix.down), attention_output=attention_output, head="q8_0")


def _wanted(mix: Mix, role: str, place: Place) -> str:
    if role == "head":
        return mix.head
    if role in ("key", "value") and _eight_experts(place):
        return "q8_0"
    exceptions = {"value": mix.value, "down": mix.down, "attention_output": mix.attention_output}.get(role, ())
    wanted = next((kind for kind, holds in exceptions if holds(place)), mix.base)
    if role == "value" and place.model.is_70b and wanted in ("q3_k", "q4_k"):
        return "q5_k"
    return wanted


def _fitting(wanted: str, columns: int) -> Scheme | None:
    schemes = (SCHEMES[wanted], SCHEMES[_FOR_ODD_ROWS.get(wanted, wanted)])
    return next((scheme for scheme in schemes if fits(scheme, columns)), None)


def fits(scheme: Scheme, columns: int) -> bool:
    """Whether rows of that length are whole blocks."""
    return columns % BY_GRID[scheme.weights].values == 0


def file_type(mix: str | None, sizes: Mapping[str, int]) -> int:
    """For `general.file_type`, which only labels a file. `sizes` has the bytes of the layers' matrices in each type."""
    if mix in MIXES:
        return MIXES[mix].file_type
    if not (blocks := sizes.keys() - _FLOAT_FILE_TYPES.keys()):
        return _FLOAT_FILE_TYPES[max(sizes, key=sizes.__getitem__)]
    from gguf import LlamaFileType

    commonest = max(sorted(blocks), key=sizes.__getitem__)
    labels = (LlamaFileType.__members__.get(f"MOSTLY_{commonest}{ending}") for ending in ("", "_M", "_MOE"))
    return int(next(filter(None, labels), LlamaFileType.GUESSED))
