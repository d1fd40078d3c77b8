"""Which quantised folders TensorRT-LLM's PyTorch backend loads, by its loaders in release 1.3.0rc3."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from ....common.errors import InputError
from ....common.fields import Fields, integer, list_of, text
from ....quantization.schemes import Scheme
from ....runtime_formats.quantized.declaration import stated_in
from ....runtime_formats.quantized.layouts import MODELOPT_FILE
from ....runtime_formats.text import parse_json
from ...schemes import gpu_note
from ..contents import Contents

_MODELOPT_ALGORITHMS = (
    *(None, "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_BLOCK_SCALES", "fp8_pb_wo", "NVFP4", "NVFP4_AWQ"),
    *("W4A16_AWQ", "W4A8_AWQ", "W4A8_NVFP4_FP8", "W4A8_MXFP4_FP8", "W4A8_MXFP4_MXFP8", "MIXED_PRECISION"),
)
_BY_ROWS, _BY_BLOCKS = "FP8_PER_CHANNEL_PER_TOKEN", "FP8_BLOCK_SCALES"
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def objection(config: Mapping[str, Any], side: Mapping[str, Any] | None) -> str | None:
    """Why it does not load a folder with this config.json and this hf_quant_config.json. None if it does."""
    fields = Fields(config, "The config")
    stated = stated_in(fields)
    if side is not None:  # That file beats config.json.
        stated = Fields(side, MODELOPT_FILE).section("quantization")
        algorithm = stated.get("quant_algo", text, None)
        if algorithm not in _MODELOPT_ALGORITHMS:
            return f"TensorRT-LLM 1.3 has no layer for ModelOpt's {algorithm}."
    elif not stated.values:
        return None
    elif (algorithm := _algorithm(stated)) is None:
        return (
            f"TensorRT-LLM 1.3 does not load this quantization_config of {stated.raw('quant_method')}. Without an "
            f"{MODELOPT_FILE} it loads only MXFP4, and FP8 in blocks of 128."
        )
    return _objection_of_class(fields, algorithm, _excluded(stated))


def _algorithm(stated: Fields) -> str | None:
    """What it makes of a quantization_config. It accepts compressed-tensors' rows, but then fails on their shape."""
    method = stated.raw("quant_method")
    if method == "mxfp4":
        return "MXFP4"
    if method == "fp8" and stated.raw("weight_block_size") == [128, 128]:
        return _BY_BLOCKS
    group = stated.section("config_groups").section("group_0")
    weights, inputs = group.section("weights"), group.section("input_activations")
    if method != "compressed-tensors" or (weights.raw("num_bits"), weights.raw("type")) != (8, "float"):
        return None
    strategies = (weights.raw("strategy"), inputs.raw("strategy"))
    if strategies == ("block", "group") and inputs.raw("group_size") == 128:
        return _BY_BLOCKS
    return None


def _excluded(stated: Fields) -> list[str]:
    keys = ("exclude_modules", "modules_to_not_convert", "ignore")
    return [name for key in keys for name in stated.get(key, list_of(text), ())]


def _objection_of_class(config: Fields, algorithm: str | None, excluded: list[str]) -> str | None:
    excludes_experts = any(name.endswith(".experts.*") for name in excluded)
    model_type = config.raw("model_type")
    sections = (config, config.section("text_config"))
    has_experts = any(section.get(key, integer, 0) for section in sections for key in _EXPERT_COUNTS)
    if algorithm == _BY_ROWS and has_experts and not excludes_experts:
        return "TensorRT-LLM 1.3 does not load experts with a scale for each row."
    if algorithm == _BY_ROWS and model_type == "phi3":
        return "TensorRT-LLM 1.3 does not load Phi-3 with a scale for each row."
    if algorithm == _BY_BLOCKS and model_type == "phi3" and not any(name.endswith(".qkv_proj") for name in excluded):
        return "TensorRT-LLM 1.3 does not load the scales of Phi-3's blocks."
    if model_type in ("llama4", "llama4_text") and stated_in(config).raw("quant_method") == "compressed-tensors":
        return "TensorRT-LLM 1.3 loads Llama 4's experts only as stacks, and compressed-tensors has them apart."
    if algorithm == "NVFP4" and model_type == "gpt_oss" and excludes_experts:
        return "TensorRT-LLM 1.3 takes gpt-oss in NVFP4 only with quantised experts and attention in floats."
    return None


def serving_notes(contents: Contents, schemes: Collection[Scheme]) -> list[str]:
    """On which GPUs it serves a finished folder, or why it does not."""
    notes = [gpu_note(scheme, "hf") for scheme in sorted(schemes, key=str)]
    if not all(scheme.serve_gpus for scheme in schemes):
        return notes
    side = contents.files.get(MODELOPT_FILE)
    with suppress(InputError):  # A declaration that is only copied may be of any form.
        if reason := objection(contents.config, parse_json(side, MODELOPT_FILE) if isinstance(side, bytes) else None):
            return [f"{reason} `weightcast plan` finds a scheme that it serves on your GPUs."]
    return notes
