"""A LoRA among a run's weights, under peft's names."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...common.errors import InputError
from ...common.fields import Fields, count, number
from ...runtime_formats.text import read_fields
from ...storage.location import Location
from ...tensors.tensor import Tensor
from ..lora import CONFIG
from ..lora.adapter import Adapter, adapter_of
from ..lora.settings import Settings

SETTABLE = ("lora_alpha", "use_rslora")
"""The keys of --set that go to a run's adapter, and not to its config."""
_VERL_SETTINGS = "lora_train_meta.json"
_PREFIX = "base_model.model."
_OF_THE_ADAPTER = re.compile(
    r"\.(lora_(A|B|embedding_[AB]|magnitude_vector)|modules_to_save|trainable_tokens_\w+)(\.|$)"
)
_WRAPPED = re.compile(r"\.(token_adapter\.)?(base_layer|original_module)(?=\.)")
_DOWN = re.compile(r"\.lora_(embedding_)?A(\.|$)")
_OF_STACKED_EXPERTS = re.compile(r"\.experts(\.base_layer)*\.lora_A\.")


class Split(NamedTuple):
    base: dict[str, Tensor]
    """Under the model's own names. Empty if the run saved only what it trained."""
    adapter: dict[str, Tensor]


def split(tensors: Mapping[str, Tensor]) -> Split:
    """Whether the base was saved goes by the matrices that the adapter wraps, as peft may save an embedding anyway."""
    adapter = {name: tensor for name, tensor in tensors.items() if _OF_THE_ADAPTER.search(name)}
    if not any(map(_DOWN.search, adapter)):
        return Split(dict(tensors), {})
    wrapped = {_module_of(name) for name in adapter if ".lora_A" in name}
    inside = (name for name in tensors if ".base_layer." in name and name not in adapter and not name.endswith("bias"))
    if not wrapped <= set(map(_module_of, inside)):
        return Split({}, dict(tensors))
    base = {_WRAPPED.sub("", name.removeprefix(_PREFIX)): each for name, each in tensors.items() if name not in adapter}
    return Split(base, adapter)


def _module_of(name: str) -> str:
    """For `target_parameters`, peft wraps one module once for each of them."""
    plain = _WRAPPED.sub("", name)
    return plain.partition(".lora_A")[0] if ".lora_A" in plain else plain.rpartition(".")[0]


def as_adapter(
    adapter: Mapping[str, Tensor], homes: Sequence[Location], stated: Mapping[str, Any], where: str
) -> Adapter:
    """`stated` is what --set gives of `SETTABLE`."""
    values, origin = _stored_settings(homes) or _from_shapes(adapter, stated, where)
    if "target_parameters" not in values and (stacked := next(filter(_OF_STACKED_EXPERTS.search, adapter), None)):
        raise InputError(
            f"{where} has a LoRA on stacked experts ({stacked}), and only peft's target_parameters say which matrices "
            f"that is for. Copy the run's {CONFIG} into that folder."
        )
    is_dora = any("lora_magnitude_vector" in name for name in adapter)
    return adapter_of(adapter, Settings(Fields({"use_dora": is_dora, **values, **stated}, origin)), where)


def _stored_settings(homes: Sequence[Location]) -> tuple[Mapping[str, Any], str] | None:
    for folder in homes:
        if CONFIG in folder.names():
            fields = read_fields(folder / CONFIG)
            return fields.values, fields.origin
        if _VERL_SETTINGS in folder.names():
            fields = read_fields(folder / _VERL_SETTINGS)
            scale = {"r": fields.get("r", count), "lora_alpha": fields.get("lora_alpha", number)}
            return {"peft_type": "LORA", **scale}, fields.origin
    return None


def _from_shapes(adapter: Mapping[str, Tensor], stated: Mapping[str, Any], where: str) -> tuple[dict[str, Any], str]:
    if "lora_alpha" not in stated:
        raise InputError(
            f"{where} holds a LoRA, but not its scale. Copy the run's {CONFIG} into that folder; or give the folder "
            "as the source, with --config BASE --set lora_alpha=N."
        )
    rank = next(tensor.rows for name, tensor in adapter.items() if _DOWN.search(name))
    return {"peft_type": "LORA", "r": rank}, f"The adapter in {where}"
