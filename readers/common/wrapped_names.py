"""The model's own tensors, without what its trainer put around and beside them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ...common.coded import Coded
from ...common.errors import listing
from ...runtime_formats.wrapped_names import without_outer_prefix, without_wrappers
from ...tensors.tensor import Tensor

_NO_PART = (".v_head.summary.weight", ".v_head.summary.bias", "._extra_state")
"""TRL's value head, and Transformer Engine's bookkeeping."""


def unwrap(tensors: Mapping[str, Tensor], where: str = "The checkpoint") -> tuple[dict[str, Tensor], list[str]]:
    """The model's own tensors under their own names, and a warning if others with values are left out."""
    spare = {name: tensor for name, tensor in tensors.items() if f".{name}".endswith(_NO_PART)}
    if spare:
        tensors = {name: tensor for name, tensor in tensors.items() if name not in spare}
    own = without_outer_prefix(without_wrappers(tensors, where))
    return own, no_part_warnings(name for name, tensor in spare.items() if tensor.size)


def no_part_warnings(names: Iterable[str]) -> list[str]:
    shown = listing(names)
    return [Coded("tensors-left-out", f"These have no part in the logits, and are left out: {shown}.")] if shown else []
