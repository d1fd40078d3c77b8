"""From the names that transformers has in memory, which a run saves, to those of the published folder.

Only the release that trained a model is sure to load the first. The base shows the second, and an adapter's
`Parameters` knows the way between them.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ...canonical.checkpoint import WIDE_FLOATS, text_section
from ...runtime_formats.quantized import is_quantized
from ...tensors.compose import split
from ...tensors.tensor import Tensor
from ..lora.names import Names, key_of
from ..lora.places import Parameters, Place


class _Apart(NamedTuple):
    block: str | None
    """What the mixture is called in its layer, if that is not its name in memory."""
    modules: Mapping[str, tuple[str, ...]]


_LIKE_QWEN = _Apart(None, {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)})
_NUMBERED = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
_LIKE_QWEN_TYPES = (
    *("afmoe", "beam", "cohere2_moe", "deepseek_v2", "deepseek_v3", "deepseek_v32", "dots1", "ernie4_5_moe"),
    *("exaone_moe", "flex_olmo", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "hunyuan_v1_moe", "jamba"),
    *("longcat_flash", "mellum", "olmoe", "qwen2_moe", "qwen3_moe", "qwen3_next", "sarvam_mla", "solar_open"),
)
_EXPERTS_APART = {
    **dict.fromkeys(_LIKE_QWEN_TYPES, _LIKE_QWEN),
    **dict.fromkeys(("minimax", "minimax_m2", "mixtral", "phimoe"), _Apart("block_sparse_moe", _NUMBERED)),
    "lfm2_moe": _Apart(None, _NUMBERED),
}
"""For a run without a base: the mixtures whose consumers read the experts one by one."""
_RENAMED = {
    "aria_text": {".experts.gate_up_proj": ".experts.fc1.weight", ".experts.down_proj": ".experts.fc2.weight"},
    "ernie4_5_moe": {".gate.moe_statics.": ".moe_statics."},
    "exaone_moe": {".gate.e_score_correction_bias": ".e_score_correction_bias"},
    "granitemoeshared": {
        "experts.gate_up_proj": "input_linear.weight",
        "experts.down_proj": "output_linear.weight",
        "router.weight": "router.layer.weight",
    },
    "phimoe": {".router.": ".gate."},
}
"""Parts of their names, in memory and published."""


class Matched(NamedTuple):
    tensors: dict[str, Tensor]
    """The run's, under the base's names."""
    strangers: dict[str, Tensor]
    """The run's that have no place in the base."""
    untouched: dict[str, Tensor]
    """The base's that the run has no values for."""


def under_the_bases_names(run: Mapping[str, Tensor], base: Mapping[str, Tensor], config: Mapping[str, Any]) -> Matched:
    parameters = Parameters(base, Names(config))
    written: set[str] = set()
    strangers = {}
    for name, tensor in _with_convolutions_apart(run, parameters):
        if tensor.dtype not in WIDE_FLOATS and (stored := parameters.stored_name(name)):
            parameters.tensors[stored] = tensor
            written.add(stored)
        elif (place := parameters.find(name, tensor.shape[0] if tensor.shape else None)) and _fits(tensor, place):
            place.write(tensor)
            written.update(place.names)
        else:
            strangers[name] = tensor
    tensors = {name: tensor for name, tensor in parameters.tensors.items() if name in written}
    untouched = {name: tensor for name, tensor in base.items() if name not in written}
    for ours, theirs in _only_renamed(strangers, untouched):
        tensors[theirs] = strangers.pop(ours)
        del untouched[theirs]
    return Matched(tensors, strangers, untouched)


def _with_convolutions_apart(run: Mapping[str, Tensor], base: Parameters) -> Iterator[tuple[str, Tensor]]:
    """In linear attention, transformers joins the short convolutions of q, k and v."""
    for name, tensor in run.items():
        parts = [name.replace(".conv1d.", f".{part}_conv1d.") for part in "qkv"] if ".conv1d." in name else []
        heights = [place.read().shape[0] for place in map(base.find, parts) if place]
        if len(heights) != 3 or sum(heights) != tensor.shape[0]:
            yield name, tensor
            continue
        matrix = tensor.reshape(tensor.shape[0], tensor.size // tensor.shape[0])
        for part, height, stop in zip(parts, heights, itertools.accumulate(heights), strict=True):
            yield part, matrix[stop - height : stop].reshape(height, *tensor.shape[1:])


def _fits(tensor: Tensor, place: Place) -> bool:
    """A run may have resized a table. It cannot be written into other experts than the base's."""
    shape = place.read().shape
    is_table = len(place.names) == 1 and len(shape) == len(tensor.shape) <= 2 and shape[1:] == tensor.shape[1:]
    return shape == tensor.shape or is_table


def _only_renamed(run: Mapping[str, Tensor], base: Mapping[str, Tensor]) -> Iterable[tuple[str, str]]:
    """Pairs of loose vectors, such as a router's correction, that are the only ones of their size in their layer.

    A module's weight is never guessed: the norms of a layer look alike, and may have been renamed in turn.
    """

    def by_traits(tensors: Mapping[str, Tensor]) -> dict[object, list[str]]:
        groups: dict[object, list[str]] = defaultdict(list)
        for name, tensor in tensors.items():
            if tensor.size == max(tensor.shape, default=1) and not name.endswith((".weight", ".bias")):
                groups[tensor.shape, tuple(re.findall(r"\.(\d+)\.", name))].append(name)
        return groups

    theirs = by_traits(base)
    pairs = ((names, theirs.get(traits, ())) for traits, names in by_traits(run).items())
    return [(ours[0], others[0]) for ours, others in pairs if len(ours) == len(others) == 1]


def top_module(name: str) -> str:
    """Such as `layers` or `vision_tower`, however a wrapper nests it."""
    return key_of(name).partition(".")[0]


def without_a_base(run: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """The model type alone says how the common mixtures were published. Other models keep their names."""
    model_type = str(text_section(config).get("model_type"))
    if not has_stacked_experts(run) or is_quantized(run):
        return dict(run)
    tensors, renamed = dict(run), _RENAMED.get(model_type, {})
    if apart := _EXPERTS_APART.get(model_type):
        tensors = dict(pair for name, tensor in run.items() for pair in _unstacked(name, tensor, apart))
        renamed = renamed | ({".mlp.": f".{apart.block}."} if apart.block else {})
    for old, new in renamed.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def has_stacked_experts(run: Mapping[str, Tensor]) -> bool:
    return any(len(tensor.shape) == 3 and ".experts." in name for name, tensor in run.items())


def _unstacked(name: str, tensor: Tensor, apart: _Apart) -> Iterator[tuple[str, Tensor]]:
    experts, _, parameter = name.rpartition(".")
    parts = apart.modules.get(parameter)
    if not parts or not experts.endswith(".experts") or len(tensor.shape) != 3 or tensor.shape[1] % len(parts):
        yield name, tensor
        return
    for expert in range(tensor.shape[0]):
        names = (f"{experts}.{expert}.{part}.weight" for part in parts)
        yield from zip(names, split(tensor[expert], len(parts)), strict=True)
