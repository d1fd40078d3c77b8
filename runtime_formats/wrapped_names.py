"""Tensor names as the model itself has them, without what a trainer's wrappers add."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

from ..common.errors import InputError
from ..tensors.tensor import Tensor

_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_fpw_module|_forward_module)\."
)
"""torch.compile, activation checkpointing, FSDP and Lightning may wrap any submodule."""
_DDP = re.compile(r"^(module\.)+")
_AROUND_THE_WHOLE = ("pretrained_model.", "base_model.model.")
"""TRL's and peft's. A model may have such a module of its own, so they count only if every name has them."""


def unwrapped_name(name: str) -> str:
    return _DDP.sub("", _WRAPPERS.sub("", name))


def without_wrappers(tensors: Mapping[str, Tensor], where: str) -> dict[str, Tensor]:
    if not any("module." in name or "_orig_mod." in name for name in tensors):  # Far quicker than the patterns.
        return dict(tensors)
    return renamed(tensors, unwrapped_name, where)


def renamed(tensors: Mapping[str, Tensor], rename: Callable[[str], str], where: str) -> dict[str, Tensor]:
    own: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if own.setdefault(right := rename(name), tensor) is not tensor:
            raise InputError(f"{where} holds two tensors that both stand for {right}. Remove one.")
    return own


def without_outer_prefix(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    prefix = next((each for each in _AROUND_THE_WHOLE if all(name.startswith(each) for name in tensors)), None)
    if prefix is None or not tensors:
        return dict(tensors)
    return without_outer_prefix({unwrapped_name(name.removeprefix(prefix)): each for name, each in tensors.items()})
