"""genai_config.json, with which onnxruntime-genai runs the folder. It rejects any key that it does not know."""

from __future__ import annotations

from typing import Any

from ...canonical.model import Model
from ...common.fields import Fields, boolean, integer, number
from ...runtime_formats.onnx import GRAPH_FILE
from .positions import usable_context

_SAMPLING = {
    "do_sample": boolean,
    "temperature": number,
    "top_k": integer,
    "top_p": number,
    "repetition_penalty": number,
}


def genai_config(model: Model) -> dict[str, Any]:
    config, attention, context = model.config, model.config.layers[0].attention, usable_context(model.config)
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
    settings = Fields(model.generation.settings, "The generation config")
    sampling = {key: value for key, kind in _SAMPLING.items() if (value := settings.get(key, kind, None)) is not None}
    sizes = {"vocab_size": config.vocab_size, "context_length": context}
    return {
        "model": {"type": "decoder", **sizes, **_token_ids(model), "decoder": decoder},
        # Attention returns a new, longer cache at each step, so there is no buffer to share.
        "search": {"max_length": context, "past_present_share_buffer": False, **sampling},
    }


def _token_ids(model: Model) -> dict[str, Any]:
    generation = model.generation
    ids = {
        "bos_token_id": generation.bos_id,
        "eos_token_id": list(generation.stop_ids) or None,
        "pad_token_id": next(iter(generation.stop_ids), None) if generation.pad_id is None else generation.pad_id,
    }
    return {key: value for key, value in ids.items() if value is not None}
