"""How a new folder stores and declares quantised weights: as the tool whose files its consumers were written for."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...common.errors import UnsupportedError
from ...quantization.grid import FP4, FP8, Grid
from ...quantization.packing.bit_fields import pack_fields, reinterpreted, shifted
from ...quantization.quantized_tensor import QuantizedTensor
from ...quantization.schemes import FP8_TENSOR, MXFP4, NVFP4, Scheme
from ...tensors.compose import from_array
from ...tensors.dtypes import F32, I32, U8, Array
from ...tensors.tensor import Recoded, Tensor
from .module import Stored, reciprocal

MODELOPT_FILE = "hf_quant_config.json"
_KEY_WEIGHTS = (".k_proj.weight", ".qkv_proj.weight", ".kv_b_proj.weight")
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
    note: str | None = None
    """What a user must know to load it."""

    @abstractmethod
    def pack(self, name: str, weight: QuantizedTensor) -> Stored:
        """The tensors that stand for the weight `name`."""

    @abstractmethod
    def declare(self, example: QuantizedTensor, excluded: Exclusions, kv_cache: bool) -> dict[str, Any]:
        """The quantization_config which says that all linear modules but the `excluded` are stored as `example` is."""

    def kv_scale(self, attention: str, part: str, scale: Tensor) -> Stored:
        """The stored scale of the cached keys (`part` is "k") or values ("v") of an attention module."""
        return {f"{attention}.{part}_scale": scale.astype(F32).reshape(1)}

    def unmeasured_kv_scales(self, tensors: Mapping[str, Tensor], excluded: Exclusions) -> Stored:
        """Ones, for each attention that has no scales. transformers would leave them uninitialised."""
        attentions = (name.rsplit(".", 2)[0] for name in tensors if name.endswith(_KEY_WEIGHTS))
        cached = [name for name in attentions if set(name.split(".")).isdisjoint(excluded.towers)]
        names = (f"{attention}.{part}_scale" for attention in cached for part in "kv")
        return {name: from_array(np.ones(1, F32)) for name in names if name not in tensors}


class BlockFp8(Layout):
    """DeepSeek's."""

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


class ModelOptNvfp4(Layout):
    note = (
        "This folder is in ModelOpt's layout, for TensorRT-LLM and vLLM. transformers does not load it: "
        "for that, use --quant fp8."
    )

    def pack(self, name: str, weight: QuantizedTensor) -> Stored:
        assert isinstance(weight.scales, QuantizedTensor)
        return {
            name: pack_fields(weight.codes, 4),
            f"{name}_scale": weight.scales.codes,
            f"{name}_scale_2": weight.scales.scales.astype(F32).reshape(),
            **_input_scale(name, weight),
        }

    def declare(self, example: QuantizedTensor, excluded: Exclusions, kv_cache: bool) -> dict[str, Any]:
        static = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": example.group}
        return {
            "config_groups": {"group_0": {"input_activations": static, "weights": static, "targets": ["Linear"]}},
            "ignore": excluded.as_globs(),
            "quant_algo": example.scheme.algorithm,
            "group_size": example.group,
            **({"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}} if kv_cache else {}),
            **_PRODUCER,
            "quant_method": "modelopt",
        }

    def kv_scale(self, attention: str, part: str, scale: Tensor) -> Stored:
        """ModelOpt puts it on k_proj or v_proj, even where those are fused into one module."""
        return {f"{attention}.{part}_proj.{part}_scale": scale.astype(F32).reshape()}

    def unmeasured_kv_scales(self, tensors: Mapping[str, Tensor], excluded: Exclusions) -> Stored:
        return {}


class CompressedTensors(Layout):
    note = "transformers loads this folder with the package compressed-tensors."

    def pack(self, name: str, weight: QuantizedTensor) -> Stored:
        codes, scales = weight.grid.codes, weight.scales
        if codes.is_integer:
            return _packed_integers(name, weight)
        if codes == FP8:
            shape = (1,) if weight.grid.is_per_tensor else scales.shape
            return {
                name: weight.codes,
                f"{name}_scale": scales.astype(F32).reshape(*shape),
                **_input_scale(name, weight, 1),
            }
        stored = {f"{name}_packed": pack_fields(weight.codes, 4)}
        if isinstance(scales, QuantizedTensor):
            return stored | {
                f"{name}_scale": scales.codes,
                f"{name}_global_scale": reciprocal(scales.scales).reshape(1),
            }
        return stored | {f"{name}_scale": reinterpreted(scales, U8)}

    def declare(self, example: QuantizedTensor, excluded: Exclusions, kv_cache: bool) -> dict[str, Any]:
        """TensorRT-LLM takes `ignore` as globs, and all others take its marked entries as regular expressions."""
        group = {"targets": ["Linear"], "weights": _arguments(example.grid, example.group)}
        if (activations := example.scheme.activations) is not None:
            by_token = {"strategy": "token", "dynamic": True} if activations.is_per_row else {}
            group["input_activations"] = _arguments(activations, example.group) | by_token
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
    elif grid.has_tensor_scale:
        blocks = by_group | {"strategy": "tensor_group"}
    else:
        blocks = by_group | ({"scale_dtype": "torch.uint8"} if grid == MXFP4 else {})
    return {"num_bits": bits, "type": "float", **blocks, "symmetric": True, "dynamic": False}


def _input_scale(name: str, weight: QuantizedTensor, *shape: int) -> Stored:
    return {
        f"{name.removesuffix('.weight')}.input_scale": each.astype(F32).reshape(*shape) for each in weight.input_scales
    }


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


def layout_for(scheme: Scheme) -> Layout | None:
    """None if no layout has its grid."""
    grid = scheme.weights
    if scheme.activations == NVFP4:
        return ModelOptNvfp4()
    if grid.is_in_squares:
        return BlockFp8()
    return (
        CompressedTensors() if grid == NVFP4 or (not isinstance(grid.scales, Grid) and grid.minimums is None) else None
    )


def modelopt_side_file(scheme: Scheme, excluded: Exclusions, kv_cache: bool) -> dict[str, Any]:
    """TensorRT-LLM prefers this file to config.json, and takes calibrated schemes only from it."""
    settings = {
        "quant_algo": scheme.algorithm,
        "kv_cache_quant_algo": "FP8" if kv_cache else None,
        **({"group_size": scheme.weights.columns} if scheme.weights.columns else {}),
        "exclude_modules": excluded.as_globs(),
    }
    return {**_PRODUCER, "quantization": settings}
