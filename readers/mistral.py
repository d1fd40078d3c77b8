"""Mistral's and Mixtral's native checkpoints: Meta's tensor names, with a params.json of their own."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from ..canonical.config import Config
from ..canonical.model import Model
from ..common.errors import InputError, UnsupportedError, listing
from ..common.fields import Fields, boolean, count, list_of, number, text
from ..families.naming.steps import FlattenExperts, Transpose
from ..runtime_formats.file_sets import all_tensors, count_numbered, require_files
from ..runtime_formats.torch.reader import read_state_dict
from ..runtime_formats.wrapped_names import without_outer_prefix, without_wrappers
from ..storage.location import Location
from .base import Overrides, Reader
from .common.assemble import as_one_rank, assemble, best_naming
from .common.config_keys import config_from_keys, guess
from .common.tensor_parallel import Slices
from .hf.weights import read_weights
from .meta import read_ranks
from .meta.names import NAMES, shares_head
from .meta.params import PARAMS, common_values, read_params, stated_context, unread_keys
from .tokenizers import find_tokenizer

_SAFETENSORS = ("consolidated.safetensors", "consolidated.safetensors.index.json")
_LAYER_GROUP = re.compile(r"consolidated\.(\d{2,3})\.pt")
_TEKKEN_VOCABULARY = 131072

_FIRST_MIXTRAL = NAMES.having(
    {
        "mlp.router": "block_sparse_moe.gate",
        "mlp.experts.gate": "block_sparse_moe.w1",
        "mlp.experts.up": "block_sparse_moe.w3",
        "mlp.experts.down": "block_sparse_moe.w2",
    },
    Transpose(("mlp.experts.down",)),
    FlattenExperts(),
)
"""Mixtral's first form on the hub, with the experts of a layer in one matrix."""


def detect(source: Location) -> bool:
    if source.is_file() and source.name != PARAMS and not source.name.startswith("consolidated"):
        return False
    names = source.folder.names()
    return any(name in names for name in _SAFETENSORS) or (
        PARAMS in names and "hidden_dim" in read_params(source.folder)
    )


def read(source: Location, overrides: Overrides) -> Model:
    folder = source.folder
    params = read_params(folder)
    values, windows = _config(params), _windows(params)
    guesses = []
    if values["rope_theta"] is None:  # Mistral's rule when it published 7B v0.1, whose file has none
        values["rope_theta"] = 1e4 if any(windows) else 1e6
        guesses += guess(overrides, "rope_theta", values["rope_theta"], "the rope base")
    if not stated_context(params):
        guesses += guess(overrides, "max_position_embeddings", values["max_position_embeddings"], "the context length")
    if unread := unread_keys(params):
        raise UnsupportedError(
            f"{params.origin} sets {listing(unread)}, which may change the model in a way that weightcast does not "
            "know. Use the model's Hugging Face files, or remove those keys if they change nothing."
        )
    slices = _read_slices(folder, values)
    values["tie_word_embeddings"] |= shares_head(slices)
    config, family, generation = config_from_keys(values, params.origin, overrides)
    if len(windows) > 1 and "sliding_window" not in overrides:
        config = _with_windows(config, windows)
    expected = best_naming([NAMES, _FIRST_MIXTRAL], config, slices)
    model = assemble(
        config, expected, slices, where=str(folder), layout="mistral", family=family, kv_heads_may_repeat=True
    )
    return replace(model, tokenizer=find_tokenizer(folder), generation=generation, warnings=(*guesses, *model.warnings))


def _config(params: Fields) -> dict[str, Any]:
    if (kind := params.get("model_type", text, "transformer")) != "transformer":
        raise UnsupportedError(f"{params.origin} describes a {kind} model, and weightcast reads only transformers.")
    context = 131072 if params.get("vocab_size", count) >= _TEKKEN_VOCABULARY else 32768
    values = common_values(params, context) | {
        "model_type": "mistral",
        "intermediate_size": params.get("hidden_dim", count),
        "head_dim": params.get("head_dim", count, None),
        "rope_theta": params.get("rope_theta", number, None),
        "sliding_window": _windows(params)[0],
        "tie_word_embeddings": params.get("tied_embeddings", boolean, False),
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    experts = params.section("moe")
    if experts.values:
        values["model_type"] = "mixtral"
        values["num_local_experts"] = experts.get("num_experts", count)
        values["num_experts_per_tok"] = experts.get("num_experts_per_tok", count)
    if unknown := [key for key, value in experts.values.items() if value and f"moe.{key}" not in params.asked]:
        raise UnsupportedError(f"{params.origin} sets moe.{unknown[0]}, but weightcast reads only Mixtral's experts.")
    return values


def _windows(params: Fields) -> tuple[int | None, ...]:
    """One window, or a pattern that repeats over the layers, with None for full attention."""
    kind = list_of(lambda value: None if value is None else count(value))
    stated = [params.get(key, kind, None) for key in ("sliding_window", "_sliding_window")]
    return stated[0] or stated[1] or (None,)


def _with_windows(config: Config, windows: tuple[int | None, ...]) -> Config:
    layers = (
        config.wiring.layer(replace(layer.attention, window=windows[index % len(windows)]), *layer.ops[1:])
        for index, layer in enumerate(config.layers)
    )
    return replace(config, layers=tuple(layers))


def _read_slices(folder: Location, values: dict[str, Any]) -> Slices:
    names = folder.names()
    if entry := next((name for name in _SAFETENSORS if name in names), None):
        return as_one_rank(without_outer_prefix(without_wrappers(read_weights(folder / entry).tensors, str(folder))))
    if total := count_numbered(folder, _LAYER_GROUP):  # Mixtral's first form on the hub has whole tensors in each.
        files = require_files(folder, (f"consolidated.{index:02}.pt" for index in range(total)))
        return as_one_rank(all_tensors(files, read_state_dict, "Fetch the checkpoint again."))
    if not any(name.endswith(".pth") for name in names):
        raise InputError(f"{folder} has {PARAMS} but no {_SAFETENSORS[0]}. Download or copy it into that folder.")
    heads = values["num_attention_heads"]
    return read_ranks(folder, heads * (values["head_dim"] or values["hidden_size"] // heads))


READER = Reader("mistral", detect, read)
