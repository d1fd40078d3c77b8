"""One quantised module of a checkpoint, and what the readers of all formats share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...common.errors import InputError, UnsupportedError
from ...tensors.compose import stack
from ...tensors.dtypes import FLOATS, DType
from ...tensors.quantized import Parts, Quantized
from ...tensors.regrid import round_like
from ...tensors.tensor import Tensor

Stored = dict[str, Tensor]


class Module(NamedTuple):
    scheme: str
    weight: Tensor
    """It reads as floats."""
    store: Callable[[Tensor, Tensor], Stored]
    """Rounds other values into the same form, and gives the stored tensors that change.

    The second argument is the largest magnitude in all the weights that share `matrix_scale`.
    """
    matrix_scale: Tensor | None = None
    """The one scale of the whole matrix, if it has one."""
    is_out_by_in: bool = False
    """Whether the weight is [out, in] even where the unquantised model stores [in, out]."""


def module_of(parts: Parts, pack: Callable[[Parts], Stored], is_out_by_in: bool = False) -> Module:
    """`pack` gives the stored tensors for parts of the same form."""
    matrix_scale = next(iter(parts.global_scales), parts.scales if parts.scales.size == 1 else None)
    return Module(parts.scheme, Quantized(parts), _Store(parts, pack), matrix_scale, is_out_by_in)


@dataclass(slots=True)
class _Store:
    """A closure would take five times the memory, for each of a mixture's matrices."""

    parts: Parts
    pack: Callable[[Parts], Stored]

    def __call__(self, matrix: Tensor, peak: Tensor) -> Stored:
        return self.pack(round_like(self.parts, matrix, peak))


def stacked(experts: Sequence[Module]) -> Module:
    """Experts that lie along the first axis of each stored tensor."""

    def store(matrices: Tensor, peak: Tensor) -> Stored:
        each = [expert.store(matrices[index], peak) for index, expert in enumerate(experts)]
        return {name: stack([stored[name] for stored in each]) for name in each[0]}

    return Module(experts[0].scheme, stack([expert.weight for expert in experts]), store)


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
    for suffix in (".input_scale", ".activation_scale", ".input_global_scale"):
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
