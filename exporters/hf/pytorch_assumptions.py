"""Keys of a config that a class of TensorRT-LLM's PyTorch backend does not obey, in release 1.3.0rc3.

With another value than the one that it assumes, it computes another model or fails to load. A test shows that of each.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

_SILU = {"hidden_act": "silu"}
_NORMALISED = {"norm_topk_prob": True}
_ALL_SPARSE = {"mlp_only_layers": [], "decoder_sparse_step": 1}
_UNSCALED = {"rope_scaling": None}
"""The kernel that fuses the norms of q and k with rope is never given the scaling."""

ASSUMED: dict[str, dict[str, Any]] = {
    **{f"{name}ForCausalLM": _SILU for name in ("Llama", "Mistral", "Mixtral", "Phi3", "Qwen2")},
    "DeepseekV3ForCausalLM": {**_NORMALISED, "attention_bias": False, "rope_interleave": True},
    "DeepseekV32ForCausalLM": {**_NORMALISED, "attention_bias": False},
    "Gemma3ForCausalLM": {"attention_bias": False, "final_logit_softcapping": None},
    "Glm4MoeForCausalLM": {**_NORMALISED, **_UNSCALED},
    "GptOssForCausalLM": {"swiglu_limit": 7.0},
    "NemotronHForCausalLM": {
        **_NORMALISED,
        "mlp_bias": False,
        "use_bias": False,
        "use_conv_bias": True,
        "time_step_limit": [0.0, math.inf],
    },
    "Qwen2MoeForCausalLM": {**_ALL_SPARSE, "norm_topk_prob": False},
    "Qwen3ForCausalLM": {**_SILU, **_UNSCALED},
    "Qwen3MoeForCausalLM": {**_NORMALISED, **_ALL_SPARSE, **_UNSCALED},
    "Qwen3NextForCausalLM": {**_NORMALISED, **_ALL_SPARSE},
}


def broken_assumption(name: str, config: Mapping[str, Any]) -> str | None:
    """What the class `name` would get wrong in this config, as the rest of a sentence about the backend."""
    for key, assumed in ASSUMED.get(name, {}).items():
        if config.get(key) not in (None, assumed):
            return f"computes {name} as if {key} were {json.dumps(assumed)}, but it is {json.dumps(config[key])}."
    if name == "MiniMaxM2ForCausalLM" and not config.get("auto_map"):
        return f"reads the config of {name} only with MiniMax's own code, and this one has no auto_map."
    if name == "HunYuanMoEV1ForCausalLM" and _has_own_head_size(config):
        return f"takes the head size of {name} as hidden_size / num_attention_heads, whatever head_dim says."
    text = config.get("text_config")
    if name == "Mistral3ForConditionalGeneration" and isinstance(text, Mapping):
        text_type = text.get("model_type", "mistral")
        if text_type != "mistral":
            return f"does not read a language model of the type {text_type} in {name}."
    kinds = config.get("layer_types")
    return _misplaced_windows(name, config, kinds) if isinstance(kinds, list) and kinds else None


def _has_own_head_size(config: Mapping[str, Any]) -> bool:
    size, heads = config.get("head_dim"), config.get("num_attention_heads")
    return isinstance(size, int) and isinstance(heads, int) and size * heads != config.get("hidden_size")


def _misplaced_windows(name: str, config: Mapping[str, Any], kinds: list[Any]) -> str | None:
    has_window = [kind == "sliding_attention" for kind in kinds]
    if name == "GptOssForCausalLM" and has_window != [layer % 2 == 0 for layer in range(len(kinds))]:
        return f"gives every other layer of {name} a window, whatever layer_types says."
    if name == "Exaone4ForCausalLM" and has_window[-1] and isinstance(config.get("sliding_window_pattern"), str):
        return f"gives the last layer of {name} no window, unless layer_types repeats with one global layer."
    return None
