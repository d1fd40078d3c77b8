"""The model's own tensors, without what its trainer put around and beside them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ...common.coded import Coded
from ...common.errors import InputError, listing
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
    _refuse_ungathered(own, where)
    return own, no_part_warnings(name for name, tensor in spare.items() if tensor.size)


def _refuse_ungathered(tensors: Mapping[str, Tensor], where: str) -> None:
    """A matrix that is empty by design still has two axes."""
    empty = [name for name, tensor in tensors.items() if tensor.shape == (0,) and name.endswith((".weight", "_proj"))]
    if empty:
        raise InputError(
            f"{where} has no values for {listing(empty, 3)}: their shape is [0], as DeepSpeed's ZeRO-3 saves weights "
            "that were not gathered from its ranks. Give the run's global_step folder as the source, which has them."
        )


def no_part_warnings(names: Iterable[str]) -> list[str]:
    shown = listing(names)
    return [Coded("tensors-left-out", f"These have no part in the logits, and are left out: {shown}.")] if shown else []
