"""How a new folder stores and declares quantised weights: as the tool whose files its consumers were written for."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...common.errors import UnsupportedError
from ...quantization.grid import FP4, FP8, Grid
from ...quantization.packing.bit_fields import pack_fields, pack_int4, reinterpreted, shifted
from ...quantization.quantized_tensor import QuantizedTensor
from ...quantization.schemes import FP8_TENSOR, MXFP4, Scheme
from ...tensors.compose import from_array, full, stack
from ...tensors.dtypes import F32, I32, U8, Array
from ...tensors.tensor import Recoded, Tensor
from .form import BLOCKS, BOTH, COMPRESSED, GPT_OSS, MODELOPT
from .module import Stored, reciprocal

_KEY_WEIGHTS = (".k_proj", ".qkv_proj", ".kv_b_proj")
_PRODUCER = {"producer": {"name": "weightcast"}}


class Exclusions(NamedTuple):
    """What consumers must be told not to quantise, under every name that one of them has for it."""

    modules: list[str]
    groups: list[str]
    """Modules that are excluded with all that is in them: a layer's experts, or a layer that drafts tokens."""
    towers: list[str]
    """Parts of the model that hold nothing quantised. Consumers have many paths to these, and within them."""

    def as_globs(self) -> list[str]:
        """Each is also right as a regular expression, which is how transformers reads them."""
        return sorted({*self.modules, *self.groups, *(f"{group}.*" for group in self.groups)})


class Layout(ABC):
    keeps_transposed_stacks = False
    """Whether experts that are stored as [experts, in, out] stay in one tensor. All others become modules."""
    holds_only_experts = False
    declares_kv_cache = False

    @abstractmethod
    def holds(self, scheme: Scheme) -> bool:
        """Whether it can be written in this layout."""

    @abstractmethod
    def pack(self, name: str, weight: QuantizedTensor) -> Stored:
        """The tensors that stand for the weight `name`."""

    @abstractmethod
    def declare(self, example: QuantizedTensor, excluded: Exclusions, kv_cache: bool) -> dict[str, Any]:
        """The quantization_config which says that all linear modules but the `excluded` are stored as `example` is."""

    def pack_stack(self, name: str, experts: Sequence[QuantizedTensor]) -> Stored:
        """The tensors that stand for the stack `name`, from each expert's matrix as [out, in]."""
        packed = [self.pack(name, expert) for expert in experts]
        return {key: stack([each[key] for each in packed]) for key in packed[0]}

    def side_file(self, example: QuantizedTensor, excluded: Exclusions, kv_cache: bool) -> dict[str, Any] | None:
        """hf_quant_config.json, if it has one. TensorRT-LLM takes most schemes only from there."""
        return None

    def kv_scale(self, attention: str, part: str, scale: Tensor) -> Stored:
        """The stored scale of the cached keys (`part` is "k") or values ("v") of an attention module."""
        return {f"{attention}.{part}_scale": scale.astype(F32).reshape(1)}

    def unmeasured_kv_scales(self, tensors: Mapping[str, Tensor], excluded: Exclusions) -> Stored:
        """Ones, for each attention that has no scales. transformers would leave them uninitialised."""
        attentions = (name.rsplit(".", 2)[0] for name in tensors if name.rpartition(".")[0].endswith(_KEY_WEIGHTS))
        cached = [name for name in attentions if set(name.split(".")).isdisjoint(excluded.towers)]
        names = (f"{attention}.{part}_scale" for attention in cached for part in "kv")
        return {name: from_array(np.ones(1, F32)) for name in names if name not in tensors}


class BlockFp8(Layout):
    """DeepSeek's."""

    def holds(self, scheme: Scheme) -> bool:
        return scheme.weights.is_in_squares

    def pack(self, name: str, weight: QuantizedTensor) -> Stored:
        return {name: weight.codes, f"{name}_scale_inv": weight.scales}

    def declare(self, example: QuantizedTensor, excluded: Exclusions, kv_cache: bool) -> dict[str, Any]:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [example.grid.rows, example.group],
            "modules_to_not_convert": excluded.as_globs(),
        }


class GptOssMxfp4(Layout):
    """gpt-oss's own. An expert's codes are [out, groups, 16], though its floats are [in, out]."""

    keeps_transposed_stacks = True
    holds_only_experts = True

    def holds(self, scheme: Scheme) -> bool:
        return scheme.weights == MXFP4

    def pack(self, name: str, weight: QuantizedTensor) -> Stored:
        return {
            f"{name}_blocks": pack_fields(weight.codes, 4).reshape(weight.rows, weight.scales.columns, 16),
            f"{name}_scales": reinterpreted(weight.scales, U8),
        }

    def declare(self, example: QuantizedTensor, excluded: Exclusions, kv_cache: bool) -> dict[str, Any]:
        return {"quant_method": "mxfp4", "modules_to_not_convert": excluded.as_globs()}


class ModelOpt(Layout):
    keeps_transposed_stacks = True
    declares_kv_cache = True

    def holds(self, scheme: Scheme) -> bool:
        return scheme.algorithm is not None

    def pack(self, name: str, weight: QuantizedTensor) -> Stored:
        module, scales = name.removesuffix(".weight"), weight.scales
        if weight.grid.codes.is_integer:  # TensorRT-LLM needs AWQ's factors even where they are all 1.
            return {
                name: reinterpreted(pack_int4(weight.codes), U8),
                f"{name}_scale": scales,
                f"{module}.pre_quant_scale": full((weight.columns,), 1, scales.dtype),
            }
        inputs = {f"{module}.input_scale": each.astype(F32).reshape() for each in weight.input_scales}
        if isinstance(scales, QuantizedTensor):
            return {
                name: pack_fields(weight.codes, 4),
                f"{name}_scale": scales.codes,
                f"{name}_scale_2": scales.scales.astype(F32).reshape(),
                **inputs,
            }
        shape = () if weight.grid.is_per_tensor else (weight.rows,)
        return {name: weight.codes, f"{name}_scale": scales.astype(F32).reshape(*shape), **inputs}

    def pack_stack(self, name: str, experts: Sequence[QuantizedTensor]) -> Stored:
        """Llama 4's. Codes and the scales of groups are transposed too, and all experts share the other scales."""
        packed = [self.pack("weight", expert) for expert in experts]
        stored = {}
        for key, first in packed[0].items():
            part = key.removeprefix("weight.")
            stored[name if part == "weight" else f"{name}_{part}"] = (
                stack([each[key].T for each in packed]) if first.shape else first
            )
        return stored

    def declare(self, example: QuantizedTensor, excluded: Exclusions, kv_cache: bool) -> dict[str, Any]:
        group: dict[str, Any] = {}
        if (activations := example.scheme.activations) is not None:
            group["input_activations"] = _modelopt_arguments(activations)
            if activations.is_per_row:
                group["input_activations"] |= {"strategy": "token", "dynamic": True}
        group |= {"weights": _modelopt_arguments(example.grid), "targets": ["Linear"]}
        return {
            "config_groups": {"group_0": group},
            "ignore": _modelopt_exclusions(excluded),
            "quant_algo": example.scheme.algorithm,
            **_group_size(example.grid),
            **({"kv_cache_scheme": _modelopt_arguments(FP8_TENSOR)} if kv_cache else {}),
            **_PRODUCER,
            "quant_method": "modelopt",
        }

    def side_file(self, example: QuantizedTensor, excluded: Exclusions, kv_cache: bool) -> dict[str, Any]:
        settings = {
            "quant_algo": example.scheme.algorithm,
            "kv_cache_quant_algo": "FP8" if kv_cache else None,
            **_group_size(example.grid),
            **({"has_zero_point": False, "pre_quant_scale": True} if example.grid.codes.is_integer else {}),
            "exclude_modules": _modelopt_exclusions(excluded),
        }
        return {**_PRODUCER, "quantization": settings}

    def kv_scale(self, attention: str, part: str, scale: Tensor) -> Stored:
        """ModelOpt puts it on k_proj or v_proj, even where those are fused into one module."""
        return {f"{attention}.{part}_proj.{part}_scale": scale.astype(F32).reshape()}

    def unmeasured_kv_scales(self, tensors: Mapping[str, Tensor], excluded: Exclusions) -> Stored:
        return {}


def _modelopt_arguments(grid: Grid) -> dict[str, Any]:
    """A grid in the words of ModelOpt."""
    arguments = {"dynamic": False, "num_bits": grid.codes.bits, "type": "int" if grid.codes.is_integer else "float"}
    return arguments | ({"strategy": "channel"} if grid.is_per_row else _group_size(grid))


def _group_size(grid: Grid) -> dict[str, Any]:
    return {"group_size": grid.columns} if grid.columns else {}


def _modelopt_exclusions(excluded: Exclusions) -> list[str]:
    """Engines name the modules within a tower in their own way."""
    return [*excluded.as_globs(), *(f"{start}{tower}.*" for tower in excluded.towers for start in ("", "model."))]


class CompressedTensors(Layout):
    declares_kv_cache = True

    def holds(self, scheme: Scheme) -> bool:
        return True

    def pack(self, name: str, weight: QuantizedTensor) -> Stored:
        module, scales = name.removesuffix(".weight"), weight.scales
        if weight.grid.codes.is_integer:
            return _packed_integers(name, weight)
        if weight.grid.codes == FP8:
            shape = (1,) if weight.grid.is_per_tensor else scales.shape
            return {
                name: weight.codes,
                f"{name}_scale": scales.astype(F32).reshape(*shape),
                **{f"{module}.input_scale": each.astype(F32).reshape(1) for each in weight.input_scales},
            }
        stored = {f"{name}_packed": pack_fields(weight.codes, 4)}
        if isinstance(scales, QuantizedTensor):
            return stored | {
                f"{name}_scale": scales.codes,
                f"{name}_global_scale": reciprocal(scales.scales).reshape(1),
                **{f"{module}.input_global_scale": reciprocal(each).reshape(1) for each in weight.input_scales},
            }
        return stored | {f"{name}_scale": reinterpreted(scales, U8)}

    def declare(self, example: QuantizedTensor, excluded: Exclusions, kv_cache: bool) -> dict[str, Any]:
        """TensorRT-LLM takes `ignore` as globs, and all others take its marked entries as regular expressions."""
        group: dict[str, Any] = {"targets": ["Linear"], "weights": _arguments(example.grid, example.group)}
        if (activations := example.scheme.activations) is not None:
            group["input_activations"] = _arguments(activations, example.group)
            if example.grid.is_in_squares:
                by_group = {"strategy": "group", "group_size": example.group, "dynamic": True}
                group["input_activations"] = _arguments(FP8_TENSOR, 0) | by_group
            elif activations.is_per_row:
                group["input_activations"] |= {"strategy": "token", "dynamic": True}
            elif activations.columns:  # Only the scale of the whole input is stored.
                group["input_activations"] |= {"dynamic": "local"}
        groups = [rf"re:{re.escape(name)}\." for name in excluded.groups]
        towers = [rf"re:(.*\.)?{re.escape(name)}\." for name in excluded.towers]
        return {
            "quant_method": "compressed-tensors",
            "format": _format(example.grid),
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            **({"kv_cache_scheme": _arguments(FP8_TENSOR, 0)} if kv_cache else {}),
            "ignore": [*excluded.as_globs(), *groups, *towers],
        }


class CompressedTensorsAndModelOpt(CompressedTensors):
    """The two store FP8 with one scale alike, so a folder can declare it in both ways."""

    def holds(self, scheme: Scheme) -> bool:
        return scheme.weights.is_per_tensor

    def side_file(self, example: QuantizedTensor, excluded: Exclusions, kv_cache: bool) -> dict[str, Any]:
        return ModelOpt().side_file(example, excluded, kv_cache)


def _format(grid: Grid) -> str:
    if grid.codes == FP4:
        return "nvfp4-pack-quantized" if grid.has_tensor_scale else "mxfp4-pack-quantized"
    return "pack-quantized" if grid.codes.is_integer else "float-quantized"


def _arguments(grid: Grid, group: int) -> dict[str, Any]:
    """A grid in the words of compressed-tensors."""
    bits, by_group = grid.codes.bits, {"strategy": "group", "group_size": group}
    if grid.codes.is_integer:
        return {"num_bits": bits, "type": "int", "symmetric": grid.zeros is None, **by_group}
    if grid.columns is None:
        blocks: dict[str, Any] = {"strategy": "tensor" if grid.is_per_tensor else "channel"}
    elif grid.is_in_squares:
        blocks = {"strategy": "block", "block_structure": [grid.rows, grid.columns]}
    elif grid.has_tensor_scale:
        blocks = by_group | {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    else:
        blocks = by_group | {"scale_dtype": "torch.uint8"}
    return {"num_bits": bits, "type": "float", **blocks, "symmetric": True, "dynamic": False}


def _packed_integers(name: str, weight: QuantizedTensor) -> Stored:
    bits = weight.grid.codes.bits
    fields = weight.codes if weight.zeros else shifted(weight.codes, 2 ** (bits - 1), U8)
    tensors = {
        f"{name}_packed": pack_fields(fields, bits, I32),
        f"{name}_scale": weight.scales,
        f"{name}_shape": from_array(np.array(weight.shape, np.int64)),
    }
    if weight.zeros:
        tensors[f"{name}_zero_point"] = pack_fields(Recoded(weight.zeros, U8, _whole).T, bits, I32).T
    return tensors


def _whole(zero_points: Array) -> Array:
    if (zero_points != zero_points.astype(U8)).any():
        raise UnsupportedError("A folder's zero points are whole numbers, and the source's are not. Use --quant none.")
    return zero_points


LAYOUTS: dict[str, Layout] = {
    BLOCKS: BlockFp8(),
    COMPRESSED: CompressedTensors(),
    MODELOPT: ModelOpt(),
    BOTH: CompressedTensorsAndModelOpt(),
    GPT_OSS: GptOssMxfp4(),
}
"""Those that weightcast writes."""
