"""The dtype of each tensor of a Hugging Face folder."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ...canonical.checkpoint import WIDE_FLOATS, Checkpoint, original_dtype
from ...canonical.model import Model
from ...canonical.parts.tensor_spec import TensorSpec
from ...families.naming import Slot
from ...tensors.dtypes import F32, DType
from ...tensors.tensor import Tensor
from .keep_in_fp32 import fp32_names

_CODES = re.compile(r"weight|qweight|weight_packed|W_q|trellis|_weight_qdata|_data")


def dtype_of(tensor: Tensor, spec: TensorSpec, asked: DType | None, usual: DType) -> DType:
    """transformers computes with some tensors in fp32 whatever the model's dtype, so those are not rounded."""
    if asked is None:
        return original_dtype(tensor, usual)
    return tensor.dtype if spec.keeps_precision and tensor.dtype.itemsize >= asked.itemsize else asked


def dtype_of_slot(model: Model, slot: Slot, asked: DType | None, usual: DType) -> DType:
    """Tensors of several dtypes that are stored as one are fp32, so that none is rounded."""
    found = {dtype_of(model[spec.name], spec, asked, usual) for spec in slot.specs}
    return found.pop() if len(found) == 1 else F32


def dtypes_by_name(checkpoint: Checkpoint, asked: DType | None) -> dict[str, DType]:
    """For each tensor that is plain floats, and must be rounded."""
    if asked is None and not any(tensor.parents for tensor in checkpoint.tensors.values()):
        return {}
    quantised, usual = _quantised_modules(checkpoint.tensors), checkpoint.dtype
    in_fp32 = fp32_names(checkpoint.config, usual if asked is None else asked)
    dtypes = {}
    for name, tensor in checkpoint.tensors.items():
        module, _, last = name.rpartition(".")
        if tensor.dtype in WIDE_FLOATS:
            own = original_dtype(tensor, usual)
            is_scale = last != "bias" and (module in quantised or module.removesuffix(".weight") in quantised)
            is_wider_on_purpose = own.itemsize > usual.itemsize
            keeps = is_scale or is_wider_on_purpose or (asked is not None and in_fp32.search(name))
            dtypes[name] = own if asked is None or keeps else asked
    return dtypes


def _quantised_modules(tensors: Mapping[str, Tensor]) -> set[str]:
    coded = (name.rpartition(".") for name, tensor in tensors.items() if tensor.dtype not in WIDE_FLOATS)
    return {module for module, _, last in coded if _CODES.fullmatch(last)} | {
        name.partition(".weight.quant_state.")[0] for name in tensors if ".weight.quant_state." in name
    }  # bitsandbytes may store its codes under the name of a float dtype.
