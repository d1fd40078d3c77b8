"""NVFP4 and MXFP4: e2m1 codes, two to a byte with the even column low, and a small scale for each group."""

from __future__ import annotations

from collections.abc import Mapping

from ...quantization.packing.bit_fields import pack_fields, reinterpreted, unpack_fields
from ...quantization.quantized_tensor import QuantizedTensor
from ...quantization.schemes import FP8_TENSOR, MXFP4, NVFP4, SCHEMES
from ...tensors.compose import stack
from ...tensors.dtypes import E4M3, E8M0, FLOATS, I8, U8
from ...tensors.tensor import Tensor
from .layouts import ModelOpt
from .module import Module, Stored, input_scales, misfit, module_of, reciprocal, take


def take_nvfp4(raw: Stored, run_time_scales: Mapping[str, Tensor]) -> dict[str, Module]:
    """Remove the tensors of each NVFP4 module from `raw`."""
    modules = {}
    for name in [name for name in raw if name.endswith((".weight_scale_2", ".weight_global_scale"))]:
        module = name.rpartition(".")[0]
        modules[f"{module}.weight"] = _nvfp4(raw, name, input_scales(run_time_scales, module))
    for name in [name.removesuffix("_weight_scale_2") for name in raw if name.endswith("_proj_weight_scale_2")]:
        modules[name] = _nvfp4_stack(raw, name, input_scales(run_time_scales, name))
    return modules


def _nvfp4_stack(raw: Stored, name: str, inputs: tuple[Tensor, ...]) -> Module:
    """ModelOpt's form of Llama 4's experts: each one's codes and scales are transposed, as its floats are."""
    shared = take(raw, f"{name}_weight_scale_2", FLOATS, ())
    packed, scales = raw.pop(name, None), raw.pop(f"{name}_weight_scale", None)
    if not (packed and scales and len(packed.shape) == len(scales.shape) == 3 and packed.shape[0] == scales.shape[0]):
        raise misfit(packed or shared, "part of a stack of codes that has a stack of scales")

    def expert(index: int) -> Module:
        own = {
            "expert.weight": packed[index].T,
            "expert.weight_scale": scales[index].T,
            "expert.weight_scale_2": shared,
        }
        return _nvfp4(own, "expert.weight_scale_2", inputs)

    def pack(*matrices: QuantizedTensor) -> Stored:
        return ModelOpt().pack_stack(name, matrices)

    experts = [expert(index) for index in range(packed.shape[0])]
    weight = stack([each.weight.T for each in experts])
    return Module(weight, experts[0].form, pack, matrices=lambda new: [new[e].T for e in range(len(experts))])


def _nvfp4(raw: Stored, global_name: str, inputs: tuple[Tensor, ...]) -> Module:
    """ModelOpt multiplies by its global scale, and compressed-tensors divides."""
    module, is_modelopt = global_name.rpartition(".")[0], global_name.endswith("_2")
    codes_name, scales_name = f"{module}.{'weight' if is_modelopt else 'weight_packed'}", f"{module}.weight_scale"
    packed = take(raw, codes_name, [U8])
    codes = unpack_fields(packed, 4)
    if codes.columns % 16:
        raise misfit(packed, "NVFP4's groups of 16 values")
    scales = take(raw, scales_name, [E4M3], (codes.rows, codes.columns // 16)).reshape(codes.rows, codes.columns // 16)
    stored_global = take(raw, global_name, FLOATS, ())

    def converted(scale: Tensor) -> Tensor:
        return scale if is_modelopt else reciprocal(scale)

    def pack(new: QuantizedTensor) -> Stored:
        assert isinstance(new.scales, QuantizedTensor)
        new_global = converted(new.scales.scales).reshape(*stored_global.shape)
        return {codes_name: pack_fields(new.codes, 4), scales_name: new.scales.codes, global_name: new_global}

    nested = QuantizedTensor(FP8_TENSOR, scales, converted(stored_global).reshape(1, 1))
    scheme = SCHEMES["nvfp4" if inputs else "nvfp4-wo"]
    return module_of(QuantizedTensor(NVFP4, codes, nested, scheme=scheme, input_scales=inputs), pack)


def take_mxfp4(raw: Stored) -> dict[str, Module]:
    """Remove the tensors of each MXFP4 module from `raw`: gpt-oss's, compressed-tensors' and DeepSeek's."""
    modules = {}
    for name, tensor in [each for each in raw.items() if each[1].dtype.kind in "iu" or each[0].endswith("_blocks")]:
        module = name.rpartition(".")[0]
        if name.endswith("_proj_blocks"):
            modules[name.removesuffix("_blocks")] = _gpt_oss(raw, name)
        elif name.endswith(".weight_packed") and tensor.dtype == U8:
            modules[f"{module}.weight"] = _matrix(raw, name, f"{module}.weight_scale")
        elif tensor.dtype == I8 and (scales := raw.get(f"{module}.scale")) and scales.dtype == E8M0:
            modules[name] = _matrix(raw, name, f"{module}.scale")
    return modules


def _matrix(raw: Stored, codes_name: str, scales_name: str) -> Module:
    packed = take(raw, codes_name, [U8, I8])
    if packed.columns % 16:
        raise misfit(packed, "MXFP4's groups of 32 values")
    scales = take(raw, scales_name, [U8, E8M0], (packed.rows, packed.columns // 16))
    return _mxfp4(codes_name, packed, scales_name, scales)


def _gpt_oss(raw: Stored, codes_name: str) -> Module:
    """The codes are [experts, out, groups, 16], though the unquantised weight is [experts, in, out]."""
    packed, scales_name = raw.pop(codes_name), codes_name.removesuffix("blocks") + "scales"
    if len(packed.shape) != 4 or packed.shape[3] != 16 or packed.dtype != U8 or not packed.size:
        raise misfit(packed, "MXFP4's bytes, as [experts, out, groups, 16]")
    count, rows, groups, _ = packed.shape
    tall = _mxfp4(codes_name, packed, scales_name, take(raw, scales_name, [U8, E8M0], (count, rows, groups)))

    def matrices(weight: Tensor) -> list[Tensor]:
        return [stack([weight[expert].T for expert in range(count)]).reshape(*tall.weight.shape)]

    weight = stack([tall.weight[expert * rows : (expert + 1) * rows].T for expert in range(count)])
    return tall._replace(weight=weight, matrices=matrices)


def _mxfp4(codes_name: str, packed: Tensor, scales_name: str, scales: Tensor) -> Module:
    """The matrices of a stack count as one."""
    groups = packed.columns // 16 if len(packed.shape) == 2 else packed.shape[2]
    rows = scales.size // groups

    def pack(new: QuantizedTensor) -> Stored:
        return {
            codes_name: pack_fields(new.codes, 4, packed.dtype).reshape(*packed.shape),
            scales_name: reinterpreted(new.scales, scales.dtype).reshape(*scales.shape),
        }

    codes, powers = unpack_fields(packed.reshape(rows, 16 * groups), 4), scales.reshape(rows, groups)
    return module_of(QuantizedTensor(MXFP4, codes, reinterpreted(powers, E8M0), scheme=SCHEMES["mxfp4"]), pack)
