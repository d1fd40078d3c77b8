"""A config.json that transformers 4, transformers 5 and TensorRT-LLM all read alike, whatever its family.

transformers 5 reads the spellings of 4, which ignores those of 5, and TensorRT-LLM is built on 4. So the older
spelling is added wherever it is missing. Nothing here needs to know what the model computes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from .rules.rope import NEOX_KEYS
from .rules.rope_scaling import ORIGINAL, PLAIN
from .rules.window import FULL, SLIDING

NEMOTRON_LETTERS = {"linear_attention": "M", "mamba": "M", FULL: "*", "attention": "*", "mlp": "-", "moe": "E"}
"""Nemotron-H's letter for each word by which transformers 5 names a layer."""
OLMO3_THETA = 5e5
"""The default base of OLMo 3's rope."""
_KIND_KEYS = ("rope_type", "type")
_TIED = "tie_word_embeddings"
_UNSCALED = (None, "default", "axial")
_GEMMAS = ("gemma3", "gemma3_text", "gemma3n", "gemma3n_text")
_DBRX_KEYS = ("attn_", "clip_", "kv_", "rope_", "ffn_", "moe_", "uniform_")
_BERTS = ("modernbert", "modernbert-decoder")
_BASE_KEYS = {
    **dict.fromkeys(_GEMMAS, ("rope_theta", "rope_local_base_freq")),
    **dict.fromkeys(_BERTS, ("global_rope_theta", "local_rope_theta")),
    "olmo3": ("rope_theta", "rope_theta"),
}
"""Where transformers 4 has the bases of the full and the windowed layers, in models with a rope for each."""
_LAYER_TYPES = {
    "granitemoehybrid": ("layer_types", {"linear_attention": "mamba", FULL: "attention"}),
    "zamba": ("layers_block_type", {"linear_attention": "mamba"}),
    "zamba2": ("layers_block_type", {"linear_attention": "mamba"}),
}
"""The key that lists the layers' types, and what transformers 4 calls them."""
_ASSUMED: dict[str, dict[str, Any]] = {
    "deepseek_v2": {"moe_layer_freq": 1, "scoring_func": "softmax"},
    "deepseek_v3": {"moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    "hunyuan_v1_dense": {"use_qk_norm": True, "mlp_bias": False},
    "hunyuan_v1_moe": {"use_qk_norm": True, "moe_layer_num_skipped": 0},
    "phi3": {"attention_bias": False},
    "starcoder2": {"mlp_type": "default"},
}
"""Keys that TensorRT-LLM or vLLM reads and transformers' classes lack, with the values that transformers computes."""


def portable_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `config`, and of the configs of its parts, in spellings that every consumer reads."""
    return _portable(config, "")


def _portable(config: Mapping[str, Any], outer_type: str) -> dict[str, Any]:
    model_type = str(config.get("model_type") or outer_type)
    values = {key: _untagged(value) for key, value in config.items()}
    for key, part in config.items():
        if isinstance(part, Mapping) and (key == "text_config" or "model_type" in part or "rope_parameters" in part):
            values[key] = _portable(part, model_type if key == "text_config" else "")
    for key, value in _ASSUMED.get(model_type, {}).items():
        values.setdefault(key, value)
    if model_type.startswith("qwen3_") and values.get("num_local_experts") is not None:
        values["num_experts"] = values["num_local_experts"]
    _spell_tie(values)
    if isinstance(values.get("dtype"), str):
        values["torch_dtype"] = values["dtype"]
    if model_type in _BASE_KEYS:
        _spell_two_ropes(values, model_type)
    else:
        _spell_one_rope(values, model_type)
    if model_type in _SPELLINGS:
        _SPELLINGS[model_type](values)
    if model_type in _LAYER_TYPES:
        key, names = _LAYER_TYPES[model_type]
        if isinstance(values.get(key), list):
            values[key] = [names.get(str(name), name) for name in values[key]]
    return values


def _spell_exaone_windows(values: dict[str, Any]) -> None:
    """TensorRT-LLM goes by the pattern alone, which transformers leaves at its default beside `layer_types`."""
    kinds, stated = values.get("layer_types"), values.get("sliding_window_pattern", 4)
    if not (isinstance(kinds, list) and values.get("sliding_window")):
        return
    letters = "".join("L" if kind == SLIDING else "G" for kind in kinds)
    period = (letters + "G").index("G") + 1
    usual = "L" * (period - 1) + "G"
    if not (usual * len(letters)).startswith(letters):
        values["sliding_window_pattern"] = letters
    elif stated != period and (stated != usual or letters.endswith("L")):  # With letters, its last layer is global.
        values["sliding_window_pattern"] = period


def _spell_nemotron_layers(values: dict[str, Any]) -> None:
    """transformers 5 saves a word for each layer, and neither their letters nor their count."""
    if isinstance(words := values.get("layers_block_type"), list):
        values["hybrid_override_pattern"] = "".join(NEMOTRON_LETTERS.get(str(word), str(word)) for word in words)
        values["num_hidden_layers"] = len(words)


def _spell_yarn_betas(values: dict[str, Any]) -> None:
    """TensorRT-LLM's gpt-oss has no defaults for them."""
    scaling = _section(values, "rope_scaling")
    if _kind(scaling) == "yarn":
        for key, usual in (("beta_fast", 32.0), ("beta_slow", 1.0)):
            scaling[key] = scaling.get(key) or usual
        values["rope_scaling"] = scaling


def _spell_exaone_experts(values: dict[str, Any]) -> None:
    """As published. TensorRT-LLM knows the class by no other name, and finds the experts by no other list."""
    if values.get("architectures") == ["ExaoneMoeForCausalLM"]:
        values["architectures"] = ["ExaoneMoEForCausalLM"]
    if isinstance(kinds := values.get("mlp_layer_types"), list):
        values["is_moe_layer"] = [kind == "sparse" for kind in kinds]


def _spell_hunyuan_experts(values: dict[str, Any]) -> None:
    if "intermediate_size" in values:
        values.setdefault("moe_intermediate_size", values["intermediate_size"])


_SPELLINGS = {
    "exaone4": _spell_exaone_windows,
    "exaone_moe": _spell_exaone_experts,
    "gpt_oss": _spell_yarn_betas,
    "hunyuan_v1_moe": _spell_hunyuan_experts,
    "nemotron_h": _spell_nemotron_layers,
}


def _untagged(value: Any) -> Any:
    """transformers 5 writes an infinite number as an object."""
    if isinstance(value, list):
        return [_untagged(each) for each in value]
    if value in ({"__float__": "Infinity"}, {"__float__": "-Infinity"}):
        return float(value["__float__"])
    return value


def _spell_tie(values: dict[str, Any]) -> None:
    """transformers 5 goes by a wrapper's own key, and 4 by that of its text config.

    An inner false stays, as 5 saves true by default in some wrappers whose head is their own.
    """
    text = _section(values, "text_config")
    is_saved_by_5 = str(values.get("transformers_version")).startswith("5.")
    if is_saved_by_5 and text and _TIED in values:
        values["text_config"] = text | {_TIED: values[_TIED] and text.get(_TIED, True)}


def _spell_one_rope(values: dict[str, Any], model_type: str) -> None:
    gathered = _section(values, "rope_parameters")
    if any(isinstance(each, Mapping) for each in gathered.values()):
        return  # A rope for each type of layer, in a model that only transformers 5 knows.
    rope = _section(values, "rope_scaling") or gathered
    # As in transformers 5, the section that holds the scaling has the last word.
    plain = {key: each[key] for each in (gathered, values, rope) for key in PLAIN if each.get(key) is not None}
    if gathered or rope.keys() & PLAIN:
        values |= plain
        values["rope_scaling"] = _scaling(rope)
    if model_type.startswith("gpt_neox"):
        for own, usual in NEOX_KEYS.items():
            if rope.get(usual) is not None or (usual in plain and values.get(own) is None):
                values[own] = values[usual]
    if model_type == "dbrx":
        _spell_dbrx(values)
    if _kind(rope) == "longrope":
        _spell_longrope(values, model_type)


def _spell_dbrx(values: dict[str, Any]) -> None:
    """transformers 4 has the base in `attn_config`, and stops at the keys that 5 adds to that and to `ffn_config`."""
    attention = _section(values, "attn_config")
    if base := attention.get("rope_theta") or values.get("rope_theta"):
        values.setdefault("rope_theta", base)
        values["attn_config"] = attention | {"rope_theta": base}
    for name in values.keys() & {"attn_config", "ffn_config"}:
        values[name] = {key: value for key, value in _section(values, name).items() if key.startswith(_DBRX_KEYS)}


def _spell_longrope(values: dict[str, Any], model_type: str) -> None:
    """transformers 4 has the original context at the top level. Its Phi-3 takes three keys, and no others."""
    scaling = _section(values, "rope_scaling")
    original = values.get(ORIGINAL) or scaling.get(ORIGINAL)
    context = values.get("max_position_embeddings")
    if not (isinstance(original, int) and isinstance(context, int) and original > 0):
        return
    values[ORIGINAL] = original
    factor = scaling.get("factor")
    is_implied = factor is None or (isinstance(factor, int | float) and math.isclose(factor, context / original))
    if model_type in ("phi3", "phi4_multimodal") and is_implied:
        factors = {key: value for key, value in scaling.items() if key not in (*_KIND_KEYS, "factor", ORIGINAL)}
        values["rope_scaling"] = {"type": "longrope"} | factors


def _spell_two_ropes(values: dict[str, Any], model_type: str) -> None:
    """TensorRT-LLM stops at a `rope_parameters` by layer type, so that goes wherever the older keys say it all."""
    full_key, local_key = _BASE_KEYS[model_type]
    gathered = _section(values, "rope_parameters")
    full, local = _section(gathered, FULL), _section(gathered, SLIDING)
    if FULL not in gathered and SLIDING not in gathered:
        full = gathered
    stated = _section(values, "rope_scaling")
    full |= stated | ({"rope_type": _kind(stated)} if _kind(stated) else {})
    for key, rope in ((local_key, local), (full_key, full)):
        if rope.get("rope_theta") is not None:
            values[key] = rope["rope_theta"]
    if full:
        values["rope_scaling"] = _scaling(full)
    if model_type == "olmo3":
        # transformers 5 gives the one base to the full layers alone, and its default to the others.
        plain = {"rope_type": "default", "rope_theta": values.get(full_key) or OLMO3_THETA}
        by_type = {FULL: plain | full, SLIDING: plain | local}
        if any(rope["rope_theta"] != OLMO3_THETA for rope in by_type.values()):
            values["rope_parameters"] = by_type
            return
    if _scaling(local) is None and model_type not in _BERTS:  # Their `rope_scaling` would scale all layers.
        values.pop("rope_parameters", None)


def _scaling(rope: Mapping[str, Any]) -> dict[str, Any] | None:
    """The `rope_scaling` of transformers 4. Its older classes, and makers' own code, read the kind from `type`."""
    settings = {key: value for key, value in rope.items() if key not in (*PLAIN, *_KIND_KEYS)}
    kind = _kind(rope)
    if kind in _UNSCALED and not settings:
        return None
    kind = kind or "default"
    return {"rope_type": kind, "type": rope.get("type") or kind, **settings}


def _kind(rope: Mapping[str, Any]) -> Any:
    return rope.get("rope_type") or rope.get("type")


def _section(values: Mapping[str, Any], key: str) -> dict[str, Any]:
    section = values.get(key)
    return dict(section) if isinstance(section, Mapping) else {}
