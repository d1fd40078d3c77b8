"""TensorRT-LLM's PyTorch backend, in release 1.3.0rc3: the classes that it lists, and how it is started on a folder."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ...canonical.checkpoint import WIDE_FLOATS, text_section
from ...canonical.model import DecoderModel, Model
from ...common.errors import InputError
from ...common.fields import Fields, boolean, count, list_of, text
from ...tensors.tensor import Tensor
from ..server_options import SERVER_FILE, cache_options, local_folder, options_files, repeating_windows, windows
from ..serving.table import ENGINES
from .pytorch_assumptions import broken_assumption

_CAUSAL = """DeciLM DeepseekV3 DeepseekV32 Exaone4 ExaoneMoE Gemma3 Glm4Moe GptOss HCXVision Llama MiniMaxM2 Mistral
    Mixtral Nemotron NemotronH NemotronNAS Phi3 Phi4MM Qwen2 Qwen3 Qwen3Moe Qwen3Next"""
_CONDITIONAL = "Gemma3 Llama4 LlavaNext Mistral3 Mllama Qwen2VL Qwen2_5_VL Qwen3VL Qwen3VLMoe"
LISTED = frozenset(
    {
        *(f"{name}ForCausalLM" for name in _CAUSAL.split()),
        *(f"{name}ForConditionalGeneration" for name in _CONDITIONAL.split()),
        *("LlavaLlamaModel", "NemotronH_Nano_VL_V2"),
    }
)
"""The classes that generate text, from the two tables of its supported-models.md."""
UNLISTED = (
    *(f"{name}ForCausalLM" for name in ("HunYuanDenseV1", "HunYuanMoEV1", "MistralLarge3", "Qwen2Moe", "SeedOss")),
    *("Starcoder2ForCausalLM", "BertForSequenceClassification", "Qwen2ForProcessRewardModel", "Qwen2ForRewardModel"),
)
"""Further classes that it has code for."""
_RECURRENT = ("NemotronHForCausalLM", "NemotronH_Nano_VL_V2", "Qwen3NextForCausalLM")
_ONE_CACHE_SIZE = ("Gemma3ForConditionalGeneration",)
"""These apply their windows themselves, with FlashInfer, whose cache has the same length in every layer."""


def class_of(config: Mapping[str, Any]) -> str | None:
    """The class by which the backend picks its code."""
    classes = config.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else None


def language_model_keys(config: Mapping[str, Any]) -> Fields:
    return Fields(text_section(config), "The model's config")


def class_refusal(config: Mapping[str, Any]) -> str | None:
    """Why the backend would not compute a folder with this config, whatever its weights are. None if it would."""
    backend = f"The PyTorch backend of TensorRT-LLM {ENGINES['trtllm'].release}"
    if (name := class_of(config)) not in (*LISTED, *UNLISTED):
        return f"{backend} does not list {name or 'its class'}."
    with suppress(InputError):  # A config that is only copied may be of any form.
        if "full_attention" in language_model_keys(config).section("rope_parameters"):
            return f"{backend} does not read rope_parameters by layer type."
    broken = broken_assumption(str(name), config)
    return broken and f"{backend} {broken}"


def experts_refusal(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str | None:
    """Why the backend does not load these tensors of Qwen3-VL's experts. None if it does, and for any other model."""
    if class_of(config) != "Qwen3VLMoeForConditionalGeneration":
        return None
    hidden_size = language_model_keys(config).raw("hidden_size")
    for name, tensor in tensors.items():
        is_float_stack = name.endswith(".experts.gate_up_proj") and tensor.dtype in WIDE_FLOATS
        if ".experts.0." in name or (is_float_stack and tensor.shape[1:2] != (hidden_size,)):
            return "TensorRT-LLM loads Qwen3-VL's experts only as they are published, in stacks of [in, out]."
    return None


def kv_heads_as_loaded(config: Mapping[str, Any], scheme: str, kv_heads: int) -> int:
    """Hunyuan's loaders count kv heads by the stored rows, and int4 packs two rows into one."""
    is_miscounted = scheme == "int4-group" and str(class_of(config)).startswith("HunYuan")
    return max(1, kv_heads // 2) if is_miscounted else kv_heads


def served_windows(model: Model, config: Mapping[str, Any]) -> list[int]:
    """The windows that the server is given, to repeat over the layers. `config` is the folder's."""
    if class_of(config) not in LISTED or class_of(config) in _ONE_CACHE_SIZE:
        return []
    return windows(model.config) if isinstance(model, DecoderModel) else _windows_by_name(language_model_keys(config))


def _windows_by_name(keys: Fields) -> list[int]:
    window = keys.raw("sliding_window")
    if not (isinstance(window, int) and window > 0) or not keys.get("use_sliding_window", boolean, True):
        return []
    context = keys.get("max_position_embeddings", count, window + 1)
    if kinds := keys.get("layer_types", list_of(text), ()):
        return repeating_windows([window if kind == "sliding_attention" else None for kind in kinds], context)
    if keys.raw("sliding_window_pattern") or keys.raw("max_window_layers"):  # Only the class knows which layers.
        return []
    return repeating_windows([window], context)


def server_files(model: Model, config: Mapping[str, Any]) -> dict[str, bytes]:
    """serve.yaml, for a folder with this config that the backend would otherwise serve wrongly, or not at all."""
    return options_files(cache_options(served_windows(model, config), class_of(config) in _RECURRENT))


def serve_commands(path: str, model: Model, config: Mapping[str, Any], **flags: object) -> list[str]:
    """The commands that serve a folder which holds its `server_files`."""
    folder, fetch = local_folder(path)
    words = ["trtllm-serve", folder, "--backend", "pytorch"]
    for name, value in flags.items():
        words += [f"--{name}", str(value)]
    if server_files(model, config):
        words += ["--extra_llm_api_options", f"{folder}/{SERVER_FILE}"]
    return [*fetch, shlex.join(words)]
