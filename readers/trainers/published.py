"""From the names that transformers has in memory, which a run saves, to those of the published folder.

Only the release that trained a model is sure to load the first. The base shows the second, and an adapter's
`Parameters` knows the way between them.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ...tensors.compose import split
from ...tensors.tensor import Tensor
from ..lora.names import Names, key_of
from ..lora.places import Parameters, Place
from .config import text_section

_STACKED = re.compile(r"(?P<layer>.*)\.(?P<block>mlp|feed_forward)\.experts\.(?P<parameter>gate_up_proj|down_proj)")


class _Apart(NamedTuple):
    block: str | None
    """What the mixture is called in its layer, if that is not its name in memory."""
    modules: Mapping[str, tuple[str, ...]]


_LIKE_QWEN = _Apart(None, {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)})
_NUMBERED = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
_EXPERTS_APART = {
    **dict.fromkeys(
        [
            "afmoe",
            "deepseek_v2",
            "deepseek_v3",
            "dots1",
            "ernie4_5_moe",
            "exaone_moe",
            "flex_olmo",
            "glm4_moe",
            "glm4_moe_lite",
            "glm4v_moe_text",
            "glm_moe_dsa",
            "hunyuan_v1_moe",
            "longcat_flash",
            "olmoe",
            "qwen2_moe",
            "qwen3_moe",
            "qwen3_next",
            "solar_open",
        ],
        _LIKE_QWEN,
    ),
    **dict.fromkeys(("jamba",), _LIKE_QWEN),
    **dict.fromkeys(("lfm2_moe",), _Apart(None, _NUMBERED)),
    **dict.fromkeys(("minimax", "minimax_m2", "mixtral", "phimoe"), _Apart("block_sparse_moe", _NUMBERED)),
}
"""For a run without a base: the mixtures whose consumers read the experts one by one."""
_RENAMED = {
    "ernie4_5_moe": {".gate.moe_statics.": ".moe_statics."},
    "phimoe": {".router.": ".gate."},
}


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
    for name, tensor in run.items():
        place = parameters.find(name, tensor.shape[0] if tensor.shape else None)
        if place and (fitted := _fitted(tensor, place)):
            place.write(fitted)
            written.update(place.names)
        else:
            strangers[name] = tensor
    tensors = {name: tensor for name, tensor in parameters.tensors.items() if name in written}
    untouched = {name: tensor for name, tensor in base.items() if name not in written}
    for ours, theirs in _only_renamed(strangers, untouched):
        tensors[theirs] = strangers.pop(ours)
        del untouched[theirs]
    return Matched(tensors, strangers, untouched)


def _fitted(tensor: Tensor, place: Place) -> Tensor | None:
    """A run may have resized a table. It cannot be written into other experts than the base's."""
    shape = place.read().shape
    is_table = len(place.names) == 1 and len(shape) == len(tensor.shape) <= 2 and shape[1:] == tensor.shape[1:]
    return tensor if shape == tensor.shape or is_table else None


def _only_renamed(run: Mapping[str, Tensor], base: Mapping[str, Tensor]) -> Iterable[tuple[str, str]]:
    """Pairs of vectors that are each the only one of their size and kind in their layer, so that nothing else fits."""

    def by_traits(tensors: Mapping[str, Tensor]) -> dict[object, list[str]]:
        groups = defaultdict(list)
        for name, tensor in tensors.items():
            if tensor.size == max(tensor.shape, default=1):
                groups[tensor.shape, name.rpartition(".")[2], tuple(re.findall(r"\.(\d+)\.", name))].append(name)
        return groups

    theirs = by_traits(base)
    pairs = ((names, theirs.get(traits, ())) for traits, names in by_traits(run).items())
    return [(ours[0], others[0]) for ours, others in pairs if len(ours) == len(others) == 1]


def top_module(name: str) -> str:
    """Such as `layers` or `vision_tower`, however a wrapper nests it."""
    return key_of(name).partition(".")[0]


def with_experts_apart(run: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Without a base to go by, the model type says how the experts were published."""
    model_type = str(text_section(config).get("model_type"))
    stacks = {name: match for name, each in run.items() if len(each.shape) == 3 and (match := _STACKED.fullmatch(name))}
    if (
        model_type not in _EXPERTS_APART
        or not stacks
        or any(run[name].shape[1] % 2 for name in stacks if "gate" in name)
    ):
        return dict(run)
    block, modules = _EXPERTS_APART[model_type]
    renamed = _RENAMED.get(model_type, {}) | ({".mlp.": f".{block}."} if block else {})
    tensors = {name: tensor for name, tensor in run.items() if name not in stacks}
    for name, match in stacks.items():
        parts = modules[match["parameter"]]
        for expert in range(run[name].shape[0]):
            names = (f"{match['layer']}.{match['block']}.experts.{expert}.{part}.weight" for part in parts)
            tensors.update(zip(names, split(run[name][expert], len(parts)), strict=True))
    for old, new in renamed.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors
