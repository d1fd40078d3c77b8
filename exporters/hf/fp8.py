"""`export hf --quant fp8`: e4m3 with a scale for each row, laid out and declared as NVIDIA's ModelOpt does it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ...canonical.model import Model
from ...common.errors import UnsupportedError
from ...families import Family
from ...families.naming import Slot
from ...tensors.dtypes import DType
from ...tensors.quantize import quantize
from ...tensors.tensor import Tensor
from .casting import cast_unless_delicate

ALGORITHM = "FP8_PER_CHANNEL_PER_TOKEN"
SERVED = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "phi3", "gemma3_text")
"""The families that TensorRT-LLM 1.3 lists."""
NOT_FOR_TRANSFORMERS = (
    "This folder is for TensorRT-LLM 1.3, on a GPU with FP8 (Ada or later). transformers does not apply its scales: "
    "for that, export it again without --quant."
)


def caveats(model: Model, family: Family) -> Iterator[str]:
    if any(slot.is_transposed for slot in family.namings[0].slots(model.config).values()):
        raise UnsupportedError(
            f"--quant fp8 needs matrices stored as [out, in], and {family.architecture} stores them as [in, out]. "
            "Leave --quant out."
        )
    if family.model_type not in SERVED:
        yield f"TensorRT-LLM 1.3 does not list {family.architecture}, so it may not serve this folder."
    if any(layer.experts for layer in model.config.layers):
        yield "TensorRT-LLM's kernels for experts may not take a scale for each row. Check that it serves this folder."


def quantized(model: Model, slots: Mapping[str, Slot], dtype: DType) -> tuple[dict[str, Tensor], list[str]]:
    """The folder's tensors, and the modules whose matrices stay in `dtype`: routers, and those outside the layers."""
    tensors, excluded = {}, ["lm_head"]
    for name, slot in slots.items():
        if len(slot.shape) == 2 and slot.specs[0].is_layer_matrix:
            tensors[name], tensors[f"{name}_scale"] = quantize(slot.write(model.tensors), "fp8")
            continue
        tensors[name] = slot.write({spec.name: cast_unless_delicate(model, spec, dtype) for spec in slot.specs})
        if len(slot.shape) == 2:
            excluded.append(name.removesuffix(".weight"))
    return tensors, sorted(set(excluded))


def declarations(excluded: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """hf_quant_config.json, and the same for config.json's quantization_config."""
    producer = {"producer": {"name": "weightcast"}}
    fp8 = {"num_bits": 8, "type": "float"}
    group = {
        "input_activations": {"dynamic": True, **fp8, "strategy": "token"},
        "weights": {"dynamic": False, **fp8, "strategy": "channel"},
        "targets": ["Linear"],
    }
    side = {"quant_algo": ALGORITHM, "kv_cache_quant_algo": None, "exclude_modules": excluded}
    inline = {"config_groups": {"group_0": group}, "ignore": excluded, "quant_algo": ALGORITHM}
    return {**producer, "quantization": side}, {**inline, **producer, "quant_method": "modelopt"}
