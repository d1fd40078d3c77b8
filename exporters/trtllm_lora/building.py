"""What `trtllm-build` must be told for an engine to take some exported adapters."""

from __future__ import annotations

import hashlib
import json
import shlex
from collections.abc import Sequence

from ...canonical.config import Config
from ...canonical.parts.attention import Attention
from ...canonical.parts.experts import Experts
from ...common.errors import InputError, UnsupportedError
from ...common.fields import Fields, count, list_of, text
from ...runtime_formats.manifest import read_manifest
from ...storage.location import Location

TARGET = "trtllm-lora"
_EXPERT_MODULES = ("moe_h_to_4h", "moe_4h_to_h", "moe_gate")
"""In an engine with any LoRA, the MoE plugin counts on inputs for these."""
_KV_MODULES = frozenset({"attn_qkv", "attn_k", "attn_v"})


def fit_of(config: Config) -> str:
    """A digest of the shapes of the layers' matrices. An adapter fits the bases that have the same."""
    shapes = sorted((spec.name, spec.shape) for spec in config.tensors() if spec.is_layer_matrix)
    return hashlib.sha256(json.dumps(shapes).encode()).hexdigest()[:16]


def lora_flags(adapters: Sequence[Location], config: Config, checkpoint: Fields) -> list[str]:
    """`checkpoint` is the config.json of the model that `config` describes."""
    if not adapters:
        return []
    options = [_options(adapter, config) for adapter in adapters]
    targeted = {module for each in options for module in each.get("modules", list_of(text))}
    modules = sorted(targeted.union(_EXPERT_MODULES if config.find(Experts) else ()))
    _refuse_unfit(config, checkpoint, modules)
    rank = max(each.get("rank", count) for each in options)
    folders = [adapter.address for adapter in adapters]
    # Without the plugin the folders are ignored, and without the list only the first folder's modules are built.
    return [
        "--lora_plugin",
        "auto",
        "--max_lora_rank",
        str(rank),
        "--lora_target_modules",
        *modules,
        "--lora_dir",
        *folders,
    ]


def _options(adapter: Location, config: Config) -> Fields:
    manifest = read_manifest(adapter) if adapter.is_dir() else None
    if manifest is None or manifest.job.target != TARGET:
        raise InputError(
            f"--lora {adapter} was not written for TensorRT-LLM, whose loader drops parts of some adapters in silence. "
            f"Run `weightcast export {TARGET} BASE OUT --lora {shlex.quote(str(adapter))}`, and give OUT."
        )
    options = Fields(manifest.job.options, f"The manifest of {adapter}")
    if options.get("fits", text) != fit_of(config):
        raise InputError(f"--lora {adapter} was made for a base of other sizes than this checkpoint. Use its own base.")
    return options


def _refuse_unfit(config: Config, checkpoint: Fields, modules: Sequence[str]) -> None:
    scheme = checkpoint.section("quantization").get("quant_algo", text, "")
    if scheme == "FP8_PER_CHANNEL_PER_TOKEN" or "_SQ_" in scheme:
        raise UnsupportedError(
            f"TensorRT-LLM takes no LoRA under {scheme}. Export the base with --quant int8-wo, or none."
        )
    tp, kv_heads = checkpoint.section("mapping").get("tp_size", count, 1), config.first(Attention).kv_heads
    if tp > kv_heads and _KV_MODULES.intersection(modules):
        raise UnsupportedError(
            f"TensorRT-LLM does not repeat an adapter's {kv_heads} kv heads for the checkpoint's {tp} ranks. "
            f"Export the base with --tp {kv_heads} or less."
        )
