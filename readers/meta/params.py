"""What Meta's and Mistral's params.json have in common, as the keys of a Hugging Face config."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ...common.errors import UnsupportedError
from ...common.fields import Fields, count, integer, number
from ...runtime_formats.text import read_fields
from ...storage.location import Location

PARAMS = "params.json"
_OTHER_MODELS = {
    "vision": "a model that also reads images",
    "multimodal": "a multimodal model",
    "moe_args": "Llama 4",
    "use_qk_norm": "Llama 4",
    "quantization": "a quantised model",
    "lora": "a model with a built-in adapter",
}
"""By the start of a key."""
_RUN_TIME = ("max_batch_size", "model_parallel_size", "multiple_of", "ffn_dim_multiplier", "vocab_size", "n_kv_heads")


def read_params(folder: Location) -> Fields:
    params = read_fields(folder / PARAMS)
    if isinstance(params.values.get("model"), Mapping):
        params = Fields(params.values["model"], params.origin)
    for key, value in params.values.items():
        kind = next((kind for start, kind in _OTHER_MODELS.items() if key.startswith(start)), None)
        if kind and value and value != -1:
            raise UnsupportedError(
                f"{params.origin} has {key}, so this is {kind}, which weightcast does not read in this layout. "
                "Use the plain text model's checkpoint."
            )
    return params


def common_values(params: Fields, context: int, embedding_rows: int = 0) -> dict[str, Any]:
    vocabulary = params.get("vocab_size", integer, -1)
    if vocabulary < 1:
        vocabulary = embedding_rows
    return {
        "hidden_size": params.get("dim", count),
        "num_hidden_layers": params.get("n_layers", count),
        "num_attention_heads": params.get("n_heads", count),
        "num_key_value_heads": params.get("n_kv_heads", count, None),
        "rms_norm_eps": params.get("norm_eps", number, 1e-5),
        "vocab_size": vocabulary if vocabulary > 0 else None,
        "max_position_embeddings": stated_context(params) or context,
    }


def stated_context(params: Fields) -> int | None:
    stated = [params.get(key, count, None) for key in ("max_position_embeddings", "max_seq_len")]
    return stated[0] or stated[1]


def unread_keys(params: Fields) -> Iterable[str]:
    """Keys that are set, that nothing has asked for, and that are not known to be harmless."""
    harmless = params.asked.union(_RUN_TIME)
    return [key for key, value in params.values.items() if value and key not in harmless and not key.startswith("_")]
