"""How a folder stores and declares each scheme: as the tool whose files its consumers were written for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ....common.errors import UnsupportedError
from ....families.naming import Slot
from ....runtime_formats.text import json_bytes
from ....tensors.compose import from_array
from ....tensors.dtypes import F32, I32, U8, Array
from ....tensors.packing import Recoded, pack_fields, shifted
from ....tensors.quantized import Parts
from ....tensors.tensor import Tensor
from ..contents import Contents
from .exclusions import Exclusions
from .trtllm_loading import MODELOPT_FILE

_FP8, _FP4 = {"num_bits": 8, "type": "float"}, {"num_bits": 4, "type": "float", "group_size": 16}
_WHOLE_FP8 = {**_FP8, "strategy": "tensor", "symmetric": True, "dynamic": False}
_ALGORITHMS = {"fp8-static": "FP8", "nvfp4": "NVFP4"}
"""ModelOpt's names for the schemes that TensorRT-LLM takes only from its side file."""
_PRODUCER = {"producer": {"name": "weightcast"}}
_KEY_WEIGHTS = (".k_proj.weight", ".qkv_proj.weight", ".kv_b_proj.weight")
KV_CACHE_SCHEMES = ("fp8", *_ALGORITHMS)


def stored(name: str, parts: Parts) -> dict[str, Tensor]:
    """The tensors that stand for the weight `name`. A scale that covers a row or a matrix must be given once."""
    module = name.removesuffix(".weight")
    inputs = {f"{module}.input_scale": _single(scale, parts.scheme) for scale in parts.input_scales}
    if parts.scheme == "fp8":
        return {name: parts.codes, f"{name}_scale": parts.scales.astype(F32).reshape(parts.codes.rows, 1)}
    if parts.scheme == "fp8-block":
        return {name: parts.codes, f"{name}_scale_inv": parts.scales}
    if parts.scheme == "fp8-static":
        return {name: parts.codes, f"{name}_scale": _single(parts.scales, parts.scheme), **inputs}
    if parts.scheme == "nvfp4":
        scales = {f"{name}_scale": parts.scales, f"{name}_scale_2": _single(parts.global_scales[0], parts.scheme)}
        return {name: pack_fields(parts.codes, 4), **scales, **inputs}
    return _compressed_integers(name, parts)


def kv_cache_tensors(
    scheme: str, slots: Mapping[str, Slot], scales: Mapping[int, tuple[Tensor, Tensor]]
) -> dict[str, Tensor]:
    """compressed-tensors puts them on the attention. ModelOpt puts them on k_proj and v_proj, even fused ones."""
    tensors = {}
    for name, slot in slots.items():
        for spec in slot.specs:
            if spec.role == "key" and spec.is_layer_matrix and spec.layer is not None and spec.layer in scales:
                attention = name.rsplit(".", 2)[0]
                for part, scale in zip("kv", scales[spec.layer], strict=True):
                    module = f"{attention}.{part}_proj" if scheme == "nvfp4" else attention
                    tensors[f"{module}.{part}_scale"] = _single(scale, scheme)
    return tensors


def _single(scale: Tensor, scheme: str) -> Tensor:
    """ModelOpt stores one number without an axis, and compressed-tensors with one."""
    return scale.astype(F32).reshape() if scheme == "nvfp4" else scale.astype(F32).reshape(1)


def _compressed_integers(name: str, parts: Parts) -> dict[str, Tensor]:
    fields = parts.codes if parts.zeros else shifted(parts.codes, 2 ** (parts.bits - 1), U8)
    tensors = {
        f"{name}_packed": pack_fields(fields, parts.bits, I32),
        f"{name}_scale": parts.scales,
        f"{name}_shape": from_array(np.array(parts.codes.shape, np.int64)),
    }
    if parts.zeros:
        tensors[f"{name}_zero_point"] = pack_fields(Recoded(parts.zeros, U8, _whole).T, parts.bits, I32).T
    return tensors


def _whole(zero_points: Array) -> Array:
    if (zero_points != zero_points.astype(U8)).any():
        raise UnsupportedError("A folder's zero points are whole numbers, and the source's are not. Use --quant none.")
    return zero_points


def declare(contents: Contents, example: Parts, excluded: Exclusions, kv_cache: bool) -> None:
    """Say in the folder's config files that all linear modules but the `excluded` are stored as `example` is.

    transformers and vLLM read config.json. TensorRT-LLM prefers hf_quant_config.json, and takes more from it.
    """
    if example.scheme in _ALGORITHMS:
        contents.files[MODELOPT_FILE] = json_bytes(_modelopt_side_file(example.scheme, excluded, kv_cache))
        contents.is_for_trtllm = True
    if example.scheme == "nvfp4":
        contents.config["quantization_config"] = _modelopt_nvfp4(excluded, kv_cache)
        contents.notes.append(
            "This folder is in ModelOpt's layout, for TensorRT-LLM and vLLM. transformers does not load it: "
            "for that, use --quant fp8."
        )
    elif example.scheme == "fp8-block":
        contents.config["quantization_config"] = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [example.block_rows, example.group],
            "modules_to_not_convert": excluded.as_globs(),
        }
    else:
        contents.config["quantization_config"] = _compressed_tensors(example, excluded, kv_cache)
        contents.tensors |= _unmeasured_kv_scales(contents.tensors, excluded) if kv_cache else {}
        contents.notes.append("transformers loads this folder with the package compressed-tensors.")


def _unmeasured_kv_scales(tensors: Mapping[str, Tensor], excluded: Exclusions) -> dict[str, Tensor]:
    """Ones, for each attention that has no scales. transformers would leave them uninitialised."""
    attentions = (name.rsplit(".", 2)[0] for name in tensors if name.endswith(_KEY_WEIGHTS))
    cached = [name for name in attentions if set(name.split(".")).isdisjoint(excluded.towers)]
    names = (f"{attention}.{part}_scale" for attention in cached for part in "kv")
    return {name: from_array(np.ones(1, F32)) for name in names if name not in tensors}


def _compressed_tensors(example: Parts, excluded: Exclusions, kv_cache: bool) -> dict[str, Any]:
    group: dict[str, Any]
    if example.scheme == "fp8":
        by_token = _WHOLE_FP8 | {"strategy": "token", "dynamic": True}
        group = {"weights": _WHOLE_FP8 | {"strategy": "channel"}, "input_activations": by_token}
    elif example.scheme == "fp8-static":
        group = {"weights": _WHOLE_FP8, "input_activations": _WHOLE_FP8}
    else:
        weights = {"num_bits": example.bits, "type": "int", "symmetric": not example.zeros}
        group = {"weights": weights | {"strategy": "group", "group_size": example.group}}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized" if example.scheme.startswith("fp8") else "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], **group}},
        **({"kv_cache_scheme": _WHOLE_FP8} if kv_cache else {}),
        "ignore": excluded.for_compressed_tensors(),
    }


def _modelopt_side_file(scheme: str, excluded: Exclusions, kv_cache: bool) -> dict[str, Any]:
    settings = {
        "quant_algo": _ALGORITHMS[scheme],
        "kv_cache_quant_algo": "FP8" if kv_cache else None,
        **({"group_size": _FP4["group_size"]} if scheme == "nvfp4" else {}),
        "exclude_modules": excluded.as_globs(),
    }
    return {**_PRODUCER, "quantization": settings}


def _modelopt_nvfp4(excluded: Exclusions, kv_cache: bool) -> dict[str, Any]:
    static = {"dynamic": False, **_FP4}
    return {
        "config_groups": {"group_0": {"input_activations": static, "weights": static, "targets": ["Linear"]}},
        "ignore": excluded.as_globs(),
        "quant_algo": _ALGORITHMS["nvfp4"],
        "group_size": _FP4["group_size"],
        **({"kv_cache_scheme": {"dynamic": False, **_FP8}} if kv_cache else {}),
        **_PRODUCER,
        "quant_method": "modelopt",
    }
