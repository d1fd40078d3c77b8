"""Which tensors of a folder are rounded, and which of them a consumer fuses into one matrix."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from ....canonical.checkpoint import WIDE_FLOATS
from ....common.errors import UnsupportedError
from ....families.naming import Slot
from ....quantization.policy import Linear, excluded_units
from ....tensors.compose import split
from ....tensors.tensor import Tensor

_FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "gate_up_proj"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "fused_a_proj"),
    **dict.fromkeys(("wq_a", "wkv"), "fused_wqa_wkv"),
    **dict.fromkeys(("in_proj_qkv", "in_proj_z"), "in_proj_qkvz"),
}
"""TensorRT-LLM and vLLM join these by their names, and a joined matrix has one scheme and one scale."""
_EXPERTS = re.compile(r"(.*)\.(experts\..+|(?<=_moe\.)(in|out)put_linear\.weight\w*|(?<=\.moe\.)\w+_proj\.weight\w*)")
"""Granite's and Step's stacks lie directly in the mixture's module."""
_ONE_EXPERT = re.compile(r"\.experts\.[^.]*\d+\.")
USUAL_STACKS = ("gate_up_proj", "down_proj")
"""As transformers 5 holds experts."""
_GATE_AND_UP = (".gate_up_proj", ".input_linear.weight")
_IN_A_LAYER = re.compile(r"(^|\.)\d+\.")
_STAYS_IN_FLOATS = re.compile(
    r"embed|(^|\.)(wte|wpe|gate|in_proj_(a|b|ba)|weights_proj|eh_proj|dt_proj|x_proj)\.weight|_gate\.weight|router"
    r"|norm|head\b|classifier|conv|attention_bias|(^|[._])(vision|visual|audio|speech|image|vit|projector|merger)"
)
"""By name: tables, heads, routers, the few rows that steer a recurrence, and the towers of other modalities."""
_FEW_ROWS = 128
_JOINED_INDEXER = ".indexer.index_qk_proj.weight"
"""vLLM joins Qwen 4's q, k and v with its indexer, so they stay in floats too."""


def linear_named(name: str, weight: Tensor, inputs: Sequence[str] = ()) -> Linear:
    """By the name of its weight in the folder, which also names its input if the model has no canonical form."""
    experts, inputs = experts_module(name), inputs or [name]
    return Linear(name, weight, inputs, fused_name(name), experts or fused_name(name), [experts] if experts else ())


def is_in_a_stack(name: str) -> bool:
    """Whether this tensor holds something of all of a layer's experts. DBRX lays them end to end in a matrix."""
    return experts_module(name) is not None and _ONE_EXPERT.search(name) is None


def fused_name(name: str) -> str:
    """The same for all the weights that a consumer joins."""
    parent, _, last = name.removesuffix(".weight").rpartition(".")
    return f"{parent}.{_FUSED.get(last, last)}"


def experts_module(name: str) -> str | None:
    """The module that holds all of a layer's experts, if this tensor is theirs."""
    match = _EXPERTS.fullmatch(name)
    return f"{match[1]}.experts" if match else None


def find_linears(tensors: Mapping[str, Tensor], slots: Mapping[str, Slot] | None) -> list[Linear]:
    """The layers' matrices and stacks of experts: by their roles if there are `slots`, else by their names."""
    linears = []
    for name, tensor in tensors.items():
        slot = slots.get(name) if slots else None
        if tensor.dtype not in WIDE_FLOATS or not (_has_linear_role(name, slot) if slots else _has_linear_name(name)):
            continue
        if fused_name(name).removesuffix(".qkv_proj") + _JOINED_INDEXER in tensors:
            continue
        if slot and slot.is_transposed and slot.specs[0].expert is None:
            raise UnsupportedError(
                f"--quant needs matrices stored as [out, in], and {name} is stored as [in, out]. Leave --quant out."
            )
        is_matrix = len(tensor.shape) == 2 and name.endswith(".weight")
        is_of_experts = len(tensor.shape) > 1 and experts_module(name) and not name.endswith("bias")
        if is_matrix or is_of_experts:
            linears.append(linear_named(name, tensor, [spec.name for spec in slot.specs] if slot else ()))
    return linears


def matrices_by_name(tensors: Mapping[str, Tensor], excluded: Sequence[str]) -> dict[str, Tensor]:
    """The matrices that are rounded in a model that is known by name, under the names of their inputs."""
    linears = find_linears(tensors, None)
    matrices: dict[str, Tensor] = {}
    in_floats = set(excluded_units(linears, excluded))
    for linear in (each for each in linears if each.unit not in in_floats):
        parts = unstacked(linear, is_transposed_stack(linear.name, tensors)) if is_in_a_stack(linear.name) else [linear]
        matrices |= {each.name: each.weight for each in parts}
    return matrices


def _has_linear_role(name: str, slot: Slot | None) -> bool:
    """The few rows that steer a recurrence are not worth a block, and consumers expect them in floats."""
    if slot is None or not slot.specs[0].is_layer_matrix:
        return False
    is_fused = fused_name(name) != name.removesuffix(".weight")
    return is_fused or slot.specs[0].role != "linear" or slot.shape[0] >= _FEW_ROWS


def _has_linear_name(name: str) -> bool:
    return _IN_A_LAYER.search(name) is not None and _STAYS_IN_FLOATS.search(name) is None


def is_transposed_stack(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """By name: whether a stack is [experts, in, out], which the shapes of a layer's two stacks tell."""
    gate_and_up, down = (tensors[f"{experts_module(name)}.{last}"].shape for last in USUAL_STACKS)
    if len(down) == 3 and gate_and_up == (down[0], down[2], 2 * down[1]):
        return True
    if len(down) == 3 and gate_and_up == (down[0], 2 * down[2], down[1]):
        return False
    raise UnsupportedError(
        f"The shapes of {name} and its fellow are not those of stacked experts. Add --quant-exclude '*.experts'."
    )


def experts_in(linear: Linear, is_transposed: bool) -> list[Linear]:
    """A stack's matrix for each expert, as [out, in]."""
    count, matrices = linear.weight.shape[0], []
    each = len(linear.inputs) // count
    for expert in range(count):
        name, inputs = f"{linear.name}[{expert}]", linear.inputs[expert * each : (expert + 1) * each]
        weight = linear.weight[expert].T if is_transposed else linear.weight[expert]
        matrices.append(linear._replace(name=name, weight=weight, inputs=inputs, fusion_key=linear.name))
    return matrices


def unstacked(linear: Linear, is_transposed: bool) -> list[Linear]:
    """A stack as one module for each matrix, under the names that engines know."""
    names = ("gate_proj", "up_proj") if linear.name.endswith(_GATE_AND_UP) else (_last_name(linear.name),)
    return [
        linear_named(f"{linear.unit}.{expert}.{name}.weight", weight, matrix.inputs)
        for expert, matrix in enumerate(experts_in(linear, is_transposed))
        for name, weight in zip(names, split(matrix.weight, len(names)), strict=True)
    ]


def _last_name(stack: str) -> str:
    return "down_proj" if stack.endswith(".output_linear.weight") else stack.removesuffix(".weight").rpartition(".")[2]
