"""How a folder stores and declares each scheme: as the tool whose files its consumers were written for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ....common.errors import UnsupportedError
from ....runtime_formats.text import json_bytes
from ....tensors.compose import from_array
from ....tensors.dtypes import F32, I32, U8, Array
from ....tensors.packing import Recoded, pack_fields, shifted
from ....tensors.quantized import Parts
from ....tensors.tensor import Tensor
from ..contents import Contents

_FP8, _FP4 = {"num_bits": 8, "type": "float"}, {"num_bits": 4, "type": "float", "group_size": 16}
_MODELOPT: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "fp8": (
        "FP8_PER_CHANNEL_PER_TOKEN",
        {"dynamic": True, **_FP8, "strategy": "token"},
        {"dynamic": False, **_FP8, "strategy": "channel"},
    ),
    "fp8-static": ("FP8", {"dynamic": False, **_FP8}, {"dynamic": False, **_FP8}),
    "nvfp4": ("NVFP4", {"dynamic": False, **_FP4}, {"dynamic": False, **_FP4}),
}
"""ModelOpt's name for a scheme, and its description of the activations and of the weights."""
KV_CACHE_SCHEMES = tuple(_MODELOPT)


def stored(name: str, parts: Parts) -> dict[str, Tensor]:
    """The tensors that stand for the weight `name`. A scale that covers a row or a matrix must be given once."""
    module = name.removesuffix(".weight")
    inputs = {f"{module}.input_scale": _scalar(scale) for scale in parts.input_scales}
    if parts.scheme == "fp8":
        return {name: parts.codes, f"{name}_scale": parts.scales.astype(F32).reshape(parts.codes.rows)}
    if parts.scheme == "fp8-block":
        return {name: parts.codes, f"{name}_scale_inv": parts.scales}
    if parts.scheme == "fp8-static":
        return {name: parts.codes, f"{name}_scale": _scalar(parts.scales), **inputs}
    if parts.scheme == "nvfp4":
        scales = {f"{name}_scale": parts.scales, f"{name}_scale_2": _scalar(parts.global_scales[0])}
        return {name: pack_fields(parts.codes, 4), **scales, **inputs}
    return _compressed_integers(name, parts)


def _scalar(scale: Tensor) -> Tensor:
    return scale.astype(F32).reshape()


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


def declare(contents: Contents, example: Parts, excluded: Sequence[str], kv_cache: bool) -> None:
    """Say in the folder's config files that all linear modules but the `excluded` are stored as `example` is."""
    if example.scheme in _MODELOPT:
        _declare_modelopt(contents, example.scheme, list(excluded), kv_cache)
    elif example.scheme == "fp8-block":
        # transformers 5 loads Mixtral's kind of experts under another name.
        renamed = [name.replace(".block_sparse_moe.", ".mlp.") for name in excluded if name.endswith(".experts")]
        contents.config["quantization_config"] = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [example.block_rows, example.group],
            "modules_to_not_convert": sorted({*excluded, *renamed}),
        }
    else:
        weights = {"num_bits": example.bits, "type": "int", "symmetric": not example.zeros}
        weights |= {"strategy": "group", "group_size": example.group}
        contents.config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": list(excluded),
        }


def _declare_modelopt(contents: Contents, scheme: str, excluded: list[str], kv_cache: bool) -> None:
    algorithm, activations, weights = _MODELOPT[scheme]
    producer = {"producer": {"name": "weightcast"}}
    group_size = {"group_size": weights["group_size"]} if "group_size" in weights else {}
    side = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8" if kv_cache else None, **group_size}
    contents.files["hf_quant_config.json"] = json_bytes(
        {**producer, "quantization": side | {"exclude_modules": excluded}}
    )
    contents.config["quantization_config"] = {
        "config_groups": {"group_0": {"input_activations": activations, "weights": weights, "targets": ["Linear"]}},
        "ignore": excluded,
        "quant_algo": algorithm,
        **group_size,
        **({"kv_cache_scheme": {"dynamic": False, **_FP8}} if kv_cache else {}),
        **producer,
        "quant_method": "modelopt",
    }
    contents.command = ["trtllm-serve"]
    contents.notes.append(
        "This folder is in ModelOpt's layout, for TensorRT-LLM 1.3. transformers does not apply its scales: "
        "for that, use --quant fp8-block."
    )
