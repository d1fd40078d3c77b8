"""A published config as a checkpoint of full size in its published quantised form, in a sparse file of zeros."""

import fnmatch
import json
import math
import re
import shutil

from weightcast.common.arithmetic import ceil_div
from weightcast.common.fields import Fields
from weightcast.families import family_for

from .models import write_tokenizer

_BYTES = {"U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E8M0": 1, "BF16": 2, "F32": 4, "I32": 4, "I64": 8}
_LISTS_OF_FLOATS = ("exclude_modules", "ignore", "modules_to_not_convert")
_TOWERS = {"llama4": "vision_model", "gemma4": "model.vision_tower"}
_TOWERS |= dict.fromkeys(("kimi_k25", "minimax_m3_vl"), "vision_tower")
_MARKS = {"minimax_m3_vl_text": "block_sparse_moe", "step3p5": "moe.gate_proj"}
"""What tells the published naming from the family's others."""


def write_checkpoint(config_file, folder):
    """Returns the modules that its declaration calls quantised, and that none of its tensors belongs to."""
    config = json.loads(config_file.read_text())
    shutil.copy(config_file, folder / "config.json")
    text = config.get("text_config", {})
    declared = config.get("quantization_config") or text.get("quantization_config") or {}
    side_file = config_file.with_name(config_file.name.replace("_config.json", "_hf_quant_config.json"))
    if side_file.exists():
        shutil.copy(side_file, folder / "hf_quant_config.json")
        declared = declared | json.loads(side_file.read_text())["quantization"]
    forms, entries = _Forms(config, declared), {}
    for name, slot in _published_slots(config, bool(declared)).items():
        entries |= forms.entries(name, slot)
    if tower := _TOWERS.get(config["model_type"], "model.visual" if text else None):
        entries[f"{tower}.norm.weight"] = ("BF16", (64,))
    _write_sparse(folder / "model.safetensors", entries)
    write_tokenizer(folder)
    return forms.unused


def _published_slots(config, is_quantised):
    fields = Fields(config, "config.json")
    family = family_for(fields)
    base = family.wrapper.places[0].base if "text_config" in config else family.namings[0].base
    namings = [naming for naming in family.namings if naming.base == base]
    mark = _MARKS.get(family.model_type, "{expert}" if is_quantised else "")
    marked = [naming for naming in namings if any(mark in name for name in naming.modules.values())]
    return (marked or namings)[0].slots(family.read_config(fields))


class _Forms:
    def __init__(self, config, declared):
        self.declared, self.has_fp4_experts = declared, config.get("expert_dtype") == "fp4"
        self.by_module = declared.get("quantized_layers", {})
        self.tables = tuple(declared.get("modules_to_convert") or ())
        self.unused = {module for module in self.by_module if "mtp" not in module}
        patterns = [each for key in _LISTS_OF_FLOATS for each in declared.get(key) or ()]
        as_regex = (each[3:] if each.startswith("re:") else fnmatch.translate(each) for each in patterns)
        self.in_floats = re.compile("|".join(as_regex) or "(?!)")

    def entries(self, name, slot):
        spec, module = slot.specs[0], name.removesuffix(".weight")
        algorithm = self._algorithm(module, spec)
        *stack, rows, columns = slot.shape if algorithm else (0, 0)
        is_deepseeks = name.startswith("layers.")
        match algorithm:
            case "NVFP4" | "W4A16_NVFP4":
                scales = {"weight_scale": ("F8_E4M3", (rows, columns // 16)), "weight_scale_2": ("F32", ())}
                parts = {"weight": ("U8", (rows, columns // 2)), **scales}
            case "FP8":
                parts = {"weight": ("F8_E4M3", slot.shape), "weight_scale": ("F32", ())}
            case "MXFP8":
                parts = {"weight": ("F8_E4M3", slot.shape), "weight_scale": ("U8", (rows, columns // 32))}
            case "fp8" if self.has_fp4_experts and spec.expert is not None:
                parts = {"weight": ("I8", (rows, columns // 2)), "scale": ("F8_E8M0", (rows, columns // 32))}
            case "fp8":
                scale, dtype = ("scale", "F8_E8M0") if is_deepseeks else ("weight_scale_inv", "F32")
                blocks = (*stack, ceil_div(rows, 128), ceil_div(columns, 128))
                parts = {"weight": ("F8_E4M3", slot.shape), scale: (dtype, blocks)}
            case "compressed-tensors":
                parts = {"weight_packed": ("I32", (rows, columns // 8)), "weight_shape": ("I32", (2,))}
                parts["weight_scale"] = ("BF16", (rows, columns // 32))
            case "mxfp4" if stack:
                groups = (*stack, columns, rows // 32)
                return {f"{name}_blocks": ("U8", (*groups, 16)), f"{name}_scales": ("U8", groups)}
            case _ if ".shard_" in name and module.partition(".shard_")[0].endswith(self.tables):
                return {name: ("F8_E4M3", slot.shape), f"{module.partition('.shard_')[0]}.weight_scale": ("BF16", (1,))}
            case _:
                return {name: ("I64" if spec.role == "choices" else "BF16", slot.shape)}
        if algorithm in ("NVFP4", "FP8"):
            parts["input_scale"] = ("F32", ())
        return {f"{module}.{part}": entry for part, entry in parts.items()}

    def _algorithm(self, module, spec):
        if not spec.is_layer_matrix and spec.role != "lm_head":
            return None
        for holder in (module, module.partition(".experts.")[0] + ".experts" * (spec.expert is not None)):
            if holder in self.by_module:
                self.unused.discard(holder)
                return self.by_module[holder]["quant_algo"]
        method = self.declared.get("quant_method")
        if spec.role == "lm_head" or (method != "fp8" and (self.by_module or self.in_floats.match(module))):
            return None
        return "fp8" if method == "fp8" else self.declared.get("quant_algo") or method


def _write_sparse(file, entries):
    header, offset = {}, 0
    for name, (dtype, shape) in entries.items():
        span = [offset, offset := offset + _BYTES[dtype] * math.prod(shape)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    with file.open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        out.truncate(8 + len(text) + offset)
