"""Faults in one scale of an export, as a wrong exporter would write them."""

import re

import weightcast

from .folders import edit_tensors
from .models import tiny
from .quantized import BLOCKS, options_for

_ANOTHER_NAME = {
    "weight_scale": "weight_scale_inv",
    "weight_scale_inv": "weight_scale_2",
    "weight_scale_2": "weight_global_scale",
    "input_scale": "activation_scale",
    "k_proj.k_scale": "k_scale",
    "weights_scaling_factor": "per_channel_scale",
    "weights_scaling_factor_2": "weight_scale_2",
    "activation_scaling_factor": "input_scale",
    "kv_cache_scaling_factor": "kv_scale",
}
"""What another tool or scheme calls the same scale."""
_SCALES = [
    ("hf", "llama", "fp8-static", "o_proj", "weight_scale"),
    ("hf", "llama", "fp8-static", "up_proj", "weight_scale"),
    ("hf", "llama", "fp8-static", "down_proj", "input_scale"),
    ("hf", "llama", "fp8-static", "k_proj", "input_scale"),
    ("hf", "llama", "fp8-static", "self_attn", "k_proj.k_scale"),
    ("hf", "llama", "fp8-block", "o_proj", "weight_scale_inv"),
    ("hf", "llama", "nvfp4", "o_proj", "weight_scale_2"),
    ("hf", "llama", "nvfp4", "down_proj", "input_scale"),
    ("hf", "mixtral", "fp8-static", "experts.1.w2", "weight_scale"),
    ("hf", "mixtral", "fp8-static", "experts.1.w2", "input_scale"),
    ("trtllm", "llama", "fp8-static", "attention.dense", "weights_scaling_factor"),
    ("trtllm", "llama", "fp8-static", "mlp.proj", "activation_scaling_factor"),
    ("trtllm", "llama", "fp8-static", "attention", "kv_cache_scaling_factor"),
    ("trtllm", "llama", "nvfp4", "attention.dense", "weights_scaling_factor_2"),
    ("trtllm", "llama", "nvfp4", "mlp.proj", "activation_scaling_factor"),
]
FAULTS = [(*scale, fault) for scale in _SCALES for fault in ("inverted", "misnamed", "missing")]
"""Each is a target, a case, a scheme, a module of the last layer, its scale, and what is wrong with that."""


def sound_export(target, case, scheme, out):
    """Returns the source's folder and the report. It has no manifest, whose checksums would show any edit."""
    source = tiny(case, dtype="bfloat16", **BLOCKS | {"head_dim": 64}).path
    options = options_for(scheme) | {"rounding": "nearest"}
    if scheme == "fp8-static":
        options["kv_cache"] = "fp8"
    if target == "hf":
        options["engine"] = "trtllm"
    report = weightcast.export(source, out, target, **options)
    (out / "weightcast.json").unlink()
    return source, report


def plant(out, module, scale, fault):
    def edit(tensors):
        (name,) = (name for name in tensors if re.search(rf"layers\.1\.(.+\.)?{module}\.{scale}$", name))
        values = tensors.pop(name)
        if fault == "inverted":
            tensors[name] = 1 / values
        elif fault == "misnamed":
            tensors[name.removesuffix(scale) + _ANOTHER_NAME[scale]] = values

    (file,) = out.glob("*.safetensors")
    edit_tensors(file, edit)
