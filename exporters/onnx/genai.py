"""genai_config.json, with which onnxruntime-genai runs the folder. It rejects any key that it does not know."""

from __future__ import annotations

from typing import Any

from ...canonical.model import DecoderModel
from ...common.coded import Coded
from ...common.errors import listing
from ...common.fields import Fields, boolean, integer, number
from ...runtime_formats.onnx import GRAPH_FILE
from .attention import cached_form
from .positions import cached_context, usable_context

_SAMPLING = {
    "do_sample": boolean,
    "temperature": number,
    "top_k": integer,
    "top_p": number,
    "repetition_penalty": number,
    "length_penalty": number,
    "min_length": integer,
    "num_beams": integer,
}
_LACKING = (
    "min_p",
    "no_repeat_ngram_size",
    "bad_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
    "stop_strings",
)


def genai_config(model: DecoderModel) -> dict[str, Any]:
    config, attention, context = model.config, cached_form(model.config.layers[0]), usable_context(model.config)
    decoder = {
        "filename": GRAPH_FILE,
        "num_hidden_layers": len(config.layers),
        "hidden_size": config.hidden_size,
        "head_size": attention.head_dim,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "inputs": {
            **{name: name for name in ("input_ids", "attention_mask", "position_ids")},
            "past_key_names": "past_key_values.%d.key",
            "past_value_names": "past_key_values.%d.value",
        },
        "outputs": {
            "logits": "logits",
            "present_key_names": "present.%d.key",
            "present_value_names": "present.%d.value",
        },
    }
    sizes = {"vocab_size": config.vocab_size, "context_length": context}
    return {
        "model": {"type": "decoder", **sizes, **_token_ids(model), "decoder": decoder},
        # Attention returns a new, longer cache at each step, so there is no buffer to share.
        "search": {"max_length": cached_context(config), "past_present_share_buffer": False, **_sampling(model)},
    }


def _sampling(model: DecoderModel) -> dict[str, Any]:
    settings = Fields(model.generation.settings, "The generation config")
    sampling = {key: value for key, kind in _SAMPLING.items() if (value := settings.get(key, kind, None)) is not None}
    if not 0 < sampling.get("top_k", 1) <= model.config.vocab_size:
        sampling["top_k"] = model.config.vocab_size  # transformers takes 0 for no limit, and genai for greedy.
    if sampling.get("temperature") == 0:
        sampling |= {"do_sample": False, "temperature": 1.0}
    return sampling


def sampling_warnings(model: DecoderModel) -> list[str]:
    settings = model.generation.settings
    lost = [key for key in _LACKING if settings.get(key)] + ["typical_p"] * (settings.get("typical_p", 1) != 1)
    message = f"onnxruntime-genai does not apply the model's sampling defaults {listing(lost, 20)}."
    return [Coded("sampling-defaults-lost", message)] if lost else []


def _token_ids(model: DecoderModel) -> dict[str, Any]:
    generation = model.generation
    ids = {
        "bos_token_id": generation.bos_id,
        "eos_token_id": list(generation.stop_ids) or None,
        "pad_token_id": next(iter(generation.stop_ids), None) if generation.pad_id is None else generation.pad_id,
    }
    return {key: value for key, value in ids.items() if value is not None}
