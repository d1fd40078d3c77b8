"""One quantised module of a checkpoint, and what the readers of all formats share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from ...common.errors import InputError, UnsupportedError
from ...quantization.quantized_tensor import QuantizedTensor
from ...tensors.compose import stack
from ...tensors.dtypes import FLOATS, DType
from ...tensors.tensor import Tensor

Stored = dict[str, Tensor]


def _whole(weight: Tensor) -> Sequence[Tensor]:
    return (weight,)


class Module(NamedTuple):
    weight: Tensor
    """It reads as floats."""
    form: QuantizedTensor
    """The first of the matrices that it is stored as. Any others have the same grid."""
    pack: Callable[..., Stored]
    """From other such matrices to the stored tensors that change."""
    is_out_by_in: bool = False
    """Whether the weight is [out, in] even where the unquantised model stores [in, out]."""
    matrices: Callable[[Tensor], Sequence[Tensor]] = _whole
    """From other values of the weight to those of the matrices."""


def module_of(weight: QuantizedTensor, pack: Callable[[QuantizedTensor], Stored], is_out_by_in: bool = False) -> Module:
    return Module(weight, weight, pack, is_out_by_in)


def stacked(experts: Sequence[Module]) -> Module:
    """Experts that lie along the first axis of each stored tensor."""

    def pack(*matrices: QuantizedTensor) -> Stored:
        each = [expert.pack(matrix) for expert, matrix in zip(experts, matrices, strict=True)]
        return {name: stack([stored[name] for stored in each]) for name in each[0]}

    def matrices(weight: Tensor) -> list[Tensor]:
        return [weight[index] for index in range(len(experts))]

    return Module(stack([expert.weight for expert in experts]), experts[0].form, pack, matrices=matrices)


def take(raw: Stored, name: str, dtypes: Collection[DType] = FLOATS, shape: Sequence[int] | None = None) -> Tensor:
    """Remove a tensor that a quantised module must have. Without a `shape` it must be a matrix."""
    if name not in raw:
        raise InputError(f"The checkpoint has a quantised weight without its {name}. Fetch the whole checkpoint.")
    tensor = raw.pop(name)
    sizes = [[size for size in each if size != 1] for each in (tensor.shape, shape or ())]
    fits = len(tensor.shape) == 2 if shape is None else sizes[0] == sizes[1]
    if not fits or not tensor.size or tensor.dtype not in dtypes:
        kind = "floats" if dtypes is FLOATS else " or ".join(sorted(dtype.name for dtype in dtypes))
        raise misfit(tensor, f"a matrix of {kind}" if shape is None else f"{kind} {list(shape)}")
    return tensor


def input_scales(run_time_scales: Mapping[str, Tensor], module: str) -> tuple[Tensor, ...]:
    """The calibrated scale of a module's input, if it has one. compressed-tensors stores NVFP4's as its reciprocal."""
    for suffix in (".input_scale", "_input_scale", ".activation_scale", ".input_global_scale"):
        if (scale := run_time_scales.get(module + suffix)) and scale.size == 1:
            return (reciprocal(scale) if "global" in suffix else scale,)
    return ()


def reciprocal(scale: Tensor) -> Tensor:
    return scale.map(lambda value: 1 / value)


def misfit(tensor: Tensor, expected: str) -> InputError:
    return UnsupportedError(
        f"{tensor.label} is {tensor.dtype} {list(tensor.shape)}, but must be {expected}. "
        "It is damaged, or packed in another way: export from the unquantised model."
    )
