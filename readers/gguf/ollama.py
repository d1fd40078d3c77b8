"""Files of Ollama's own converter, respelled as llama.cpp's. Ollama does the same when it loads one."""

from __future__ import annotations

import re
from typing import Any

from ...runtime_formats.gguf.header import Strings
from ...tensors.tensor import Tensor

OTHER_MODALITIES = r"(v|a|mm)\."
"""Starts the tensors that llama.cpp keeps in a file of their own."""

_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_GEMMA3_DEFAULTS = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
_GEMMA3_SCALING = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
_GEMMA3_SCALED_CONTEXT = 131_072


def respell(architecture: str, keys: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Changes `keys` and `tensors` in place, and leaves any other converter's as they are."""
    prefix = f"{architecture}."
    respelled = [key for key in _KEYS if prefix + key in keys]
    for key in respelled:
        keys.setdefault(prefix + _KEYS[key], keys.pop(prefix + key))
    for name in [name for name in tensors if name.endswith(".ssm_dt")]:
        tensors[f"{name}.bias"] = tensors.pop(name)
    if "mtp.fc.weight" in tensors and f"blk.{_last_block(keys, prefix)}.attn_norm.weight" in tensors:
        keys.pop(f"{prefix}nextn_predict_layers", None)  # Its drafting layers are not among the blocks.
    if not respelled and not any(re.match(OTHER_MODALITIES, name) for name in tensors):
        return
    if architecture == "gemma3":
        _complete_gemma3(keys, tensors)
    if architecture == "mistral3" and str(keys.get("tokenizer.ggml.pre", "default")) == "default":
        keys["tokenizer.ggml.pre"] = "tekken"


def _last_block(keys: dict[str, Any], prefix: str) -> int | None:
    blocks = keys.get(f"{prefix}block_count")
    return blocks - 1 if isinstance(blocks, int) else None


def _complete_gemma3(keys: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """The files leave out what Ollama knows of the published models, and list image tokens that have no row."""
    context = keys.get("gemma3.context_length")
    is_scaled = isinstance(context, int) and context >= _GEMMA3_SCALED_CONTEXT
    for key, value in (_GEMMA3_DEFAULTS | (_GEMMA3_SCALING if is_scaled else {})).items():
        keys.setdefault(f"gemma3.{key}", value)
    tokens, embedding = keys.get("tokenizer.ggml.tokens"), tensors.get("token_embd.weight")
    if isinstance(tokens, Strings) and embedding is not None:
        keys["tokenizer.ggml.tokens"] = tokens.first(embedding.shape[0])
