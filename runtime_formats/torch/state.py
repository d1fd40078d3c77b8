"""Finding the weights in what a trainer saved."""

from __future__ import annotations

from typing import Any

from ...common.errors import InputError, listing
from ...tensors.tensor import Tensor
from ..wrapped_names import without_wrappers
from .unpickler import Record

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "module")


def state_dict(tree: Any, name: str) -> dict[str, Tensor]:
    """The tensors of the model in `tree`, under the names that they had before any trainer wrapped it."""
    for _ in _WRAPPER_KEYS:
        if isinstance(tree, dict):
            tree = next((tree[key] for key in _WRAPPER_KEYS if isinstance(tree.get(key), dict | Record)), tree)
    if not isinstance(tree, dict):
        kind = tree.name if isinstance(tree, Record) else "tensor" if isinstance(tree, Tensor) else type(tree).__name__
        raise InputError(f"{name} holds a {kind}, not a state dict. Save it with torch.save(model.state_dict(), PATH).")
    if "language_model" in tree:
        raise InputError(f"{name} is from a Megatron before Megatron-Core. Convert it with Megatron's tools first.")
    tensors: dict[str, Tensor] = {}
    for key, value in tree.items():
        if isinstance(key, str) and isinstance(value, Tensor):
            tensors[key] = value
        elif isinstance(value, Record) and ("tensor" in value.name.lower() or str(key).endswith(("weight", "bias"))):
            raise InputError(
                f"{key} in {name} is not a plain tensor but a {value.name}. "
                "Save a full state dict: gathered from all ranks, dense, unquantised and not on the meta device."
            )
    if not tensors:
        raise InputError(f"{name} holds no weights. Its keys are: {listing(tree) or 'none'}.")
    return _without_holder(without_wrappers(tensors, name))


def _without_holder(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Lightning keeps the whole model, which may have a `model` of its own, in an attribute of that name."""
    if all(key.startswith("model.") for key in tensors) and any(
        key.startswith(("model.model.", "model.lm_head.")) for key in tensors
    ):
        return {key.removeprefix("model."): tensor for key, tensor in tensors.items()}
    return tensors
