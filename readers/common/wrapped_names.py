"""Tensor names as the model itself has them, without what a trainer's wrappers add."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from ...common.coded import Coded
from ...common.errors import InputError, listing
from ...tensors.tensor import Tensor

_ANYWHERE = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_forward_module)\.")
"""torch.compile, activation checkpointing, FSDP and Lightning may wrap any submodule."""
_AROUND_THE_WHOLE = ("module.", "pretrained_model.", "base_model.model.")
"""DDP's, TRL's and peft's. A model may have such a module of its own, so they count only if every name has them."""
_NO_PART = re.compile(r"(^|\.)(v_head\.summary\.(weight|bias)|_extra_state)$")
"""TRL's value head, and Transformer Engine's bookkeeping."""


def unwrapped_name(name: str) -> str:
    return _ANYWHERE.sub("", name)


def unwrap(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """The model's own tensors under their own names, and a warning if others with values are left out."""
    spare = {name: tensor for name, tensor in tensors.items() if _NO_PART.search(name)}
    own: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if name not in spare and own.setdefault(unwrapped_name(name), tensor) is not tensor:
            raise InputError(f"{tensor.label} is stored twice, with and without a wrapper's prefix. Save it again.")
    while own and (prefix := next((p for p in _AROUND_THE_WHOLE if all(n.startswith(p) for n in own)), None)):
        own = {name.removeprefix(prefix): tensor for name, tensor in own.items()}
    return own, no_part_warnings(name for name, tensor in spare.items() if tensor.size)


def no_part_warnings(names: Iterable[str]) -> list[str]:
    shown = listing(names)
    return [Coded("tensors-left-out", f"These have no part in the logits, and are left out: {shown}.")] if shown else []
