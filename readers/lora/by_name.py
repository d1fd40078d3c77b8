"""Merging an adapter into tensors that are known by their Hugging Face names. Every step is lazy."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ...common.errors import InputError, UnsupportedError, listing
from ...tensors.lowrank import Replacement
from ...tensors.tensor import Tensor
from .adapter import Adapter, Change
from .places import Parameters, Place
from .settings import MERGE_WITH_PEFT
from .update import expect_shape, merged_stack

_ORDER = ("weight", "gate_up_proj", "gate_proj", "up_proj", "down_proj", "w1", "v1", "w2")
"""That in which transformers' modules declare their parameters, and so in which peft wraps them."""
_OTHER_TASKS = {"SEQ_CLS": "a reward model or a classifier", "TOKEN_CLS": "a classifier of tokens"}


class UnknownModulesError(InputError):
    """An adapter changes what the base does not store."""


def apply_changes(
    parameters: Parameters,
    adapter: Adapter,
    changes: Mapping[str, Change],
    is_transposed: Callable[[str], bool],
    model_type: str,
) -> None:
    """Change `parameters.tensors`. `is_transposed` tells which stored matrices are [in, out]."""
    unknown = []
    for module, change in changes.items():
        target = _target_parameter(parameters, change, changes)
        place = parameters.find(target or f"{module}.weight", change.rows)
        if change.changes_weight and place is None:
            unknown.append(module)
        elif target and place:
            place.write(_merged_parameter(place.read(), change, target, parameters))
        else:
            unknown += _replace_saved(parameters, change, adapter.where)
            if place:
                _update(parameters, place, change, is_transposed(place.names[0]))
    if unknown:
        raise _unknown(adapter, unknown, model_type)


def _unknown(adapter: Adapter, modules: list[str], model_type: str) -> InputError:
    finding = f"changes modules that this {model_type} model does not have: {listing(modules)}"
    if task := _OTHER_TASKS.get(str(adapter.settings.fields.raw("task_type"))):
        return UnsupportedError(
            f"The adapter {adapter.where} makes {task} of its base, not a text generator, and {finding}. "
            "Merge it with peft's merge_and_unload(); `weightcast export hf` takes the result."
        )
    return UnknownModulesError(
        f"The adapter {adapter.where} {finding}. Use the base model that it was trained on. If this is that model, "
        f"it stores those modules in a form that weightcast does not know. {MERGE_WITH_PEFT}"
    )


def _replace_saved(parameters: Parameters, change: Change, where: str) -> list[str]:
    """Put whole saved tensors in place of the base's. Returns the names of those that the base lacks."""
    unknown = []
    for kind, saved in change.all_saved().items():
        name = f"{change.module}.{kind}"
        if place := parameters.find(name, saved.shape[0] if saved.shape else None):
            expect_shape(saved, place.read().shape)
            place.write(Replacement(place.read(), saved))
        elif kind == "bias" and parameters.stored_name(f"{change.module}.weight"):
            raise InputError(
                f"The adapter {where} has a bias for {change.module}, and the base has none. Use its base."
            )
        else:
            unknown.append(name)
    return unknown


def _update(parameters: Parameters, place: Place, change: Change, is_transposed: bool) -> None:
    if "rows" in change.tensors:
        place.write(change.with_trained_rows(place.read()))
    low_rank = change.low_rank
    if low_rank is None:
        return
    weight = place.read()
    if len(weight.shape) < 2:
        raise InputError(f"{weight.label} is no matrix, but the adapter has LoRA for it. Use the adapter's own base.")
    is_transposed = is_transposed and not low_rank.embedding and len(weight.shape) == 2
    place.write(low_rank.merged(weight, is_transposed))
    if low_rank.bias:
        bias = parameters.find(f"{change.module}.bias", change.rows)
        if bias is None:
            raise UnsupportedError(
                f"lora_bias gives {change.module} a bias, and this model has none there. Train without lora_bias."
            )
        bias.write(low_rank.merged_bias(bias.read()))


def _target_parameter(parameters: Parameters, change: Change, changes: Mapping[str, Change]) -> str | None:
    """The parameter that this change is for, if `target_parameters` names some of its module.

    peft wraps a module once for each, and an adapter's names show only how deep a wrapper lies: the first is innermost.
    """
    if "a" not in change.tensors:
        return None
    module, depth = change.module, 0
    while module.endswith(".base_layer"):
        module, depth = module.removesuffix(".base_layer"), depth + 1
    targets = [name for name in change.settings.target_parameters(module) if parameters.find(f"{module}.{name}")]
    if not targets:
        return None
    wrappers = [f"{module}{'.base_layer' * level}" for level in range(len(targets))]
    if depth >= len(targets) or not all(wrapper in changes for wrapper in wrappers):
        raise InputError(
            f"{change.settings.fields.origin} targets {listing(targets)} of {module}, but the adapter's tensors for "
            "that module are not one pair for each. Use the config that was saved with those weights."
        )
    if len(targets) > 1 and not set(targets) <= set(_ORDER):
        raise UnsupportedError(f"Nothing tells which factors of {module} are for {listing(targets)}. {MERGE_WITH_PEFT}")
    targets.sort(key=lambda name: _ORDER.index(name) if name in _ORDER else 0, reverse=True)
    return f"{module}.{targets[depth]}"


def _merged_parameter(weight: Tensor, change: Change, name: str, parameters: Parameters) -> Tensor:
    if change.tensors.keys() != {"a", "b"} or len(weight.shape) not in (2, 3):
        raise InputError(f"The adapter's tensors for {name} are incomplete, or do not fit it. Save the adapter again.")
    a, b = change.tensors["a"], change.tensors["b"]
    experts, height, width = (1, *weight.shape)[-3:]
    scale = change.settings.scale(name, a.rows // experts)
    if height != width or len(weight.shape) == 2:
        transposed = len(weight.shape) == 3 and (a.columns, b.rows) == (height, width)
    elif parameters.names.has_transposed_experts or change.settings.is_from_peft(0, 20):
        transposed = parameters.names.has_transposed_experts
    else:
        raise UnsupportedError(
            f"The experts of {name} are square, and releases of peft differ in which of their sides is the input. "
            "Merge the adapter with the release that trained it, by merge_and_unload(), and export the result."
        )
    return merged_stack(weight, a, b, scale, transposed)
