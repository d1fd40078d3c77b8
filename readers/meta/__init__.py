"""Meta's own checkpoints of Llama 1 to 3.3 and Code Llama: params.json and a consolidated.NN.pth for each GPU."""

from __future__ import annotations

import contextlib
import re
from dataclasses import replace
from typing import Any

from ...canonical.model import DecoderModel
from ...canonical.tokenizer import Tokenizer
from ...common import limits
from ...common.coded import Coded
from ...common.errors import InputError, listing
from ...common.fields import Fields, boolean, count, number
from ...runtime_formats.file_sets import count_numbered, require_files
from ...runtime_formats.torch.reader import read_state_dict
from ...storage.location import Location
from ...tensors.tensor import Tensor
from ..base import Overrides, Reader
from ..common.assemble import assemble, best_naming
from ..common.config_keys import config_from_keys, guess, matrix
from ..common.tensor_parallel import Slices, slices_by_name
from ..tokenizers import find_tokenizer
from ..tokenizers.ranks import LLAMA3_RANKS, LLAMA3_SPECIALS
from .names import NAMES, shares_head
from .params import PARAMS, common_values, read_params, stated_context, unread_keys

_RANK_FILE = re.compile(r"consolidated\.(\d{2,3})\.pth")
_LLAMA3_VOCABULARY = LLAMA3_RANKS + LLAMA3_SPECIALS
_LLAMA32_SIZES = {(2048, 16), (3072, 28)}
_LLAMA_405B = (16384, 126)


def detect(source: Location) -> bool:
    if source.is_file() and source.name != PARAMS:
        return bool(_RANK_FILE.fullmatch(source.name))
    names = source.folder.names()
    return any(map(_RANK_FILE.fullmatch, names)) or (PARAMS in names and "dim" in read_params(source.folder))


def read(source: Location, overrides: Overrides) -> DecoderModel:
    folder = source.folder
    params = read_params(folder)
    slices = read_ranks(folder, params.get("dim", count))
    values, guesses = _config(params, slices, overrides)
    tokenizer = _tokenizer(folder, values["vocab_size"] or 0)
    values |= {"tie_word_embeddings": shares_head(slices), **_token_ids(values, tokenizer)}
    if len(values.get("eos_token_id", ())) > 1:
        guesses += guess(overrides, "eos_token_id", values["eos_token_id"], "which tokens end a reply")
    if unread := unread_keys(params):  # Meta's own loader passes over them too.
        guesses.append(
            Coded(
                "unknown-key",
                f"{params.origin} has keys that weightcast does not know, and ignores: {listing(unread)}.",
            )
        )
    config, family, generation = config_from_keys(values, params.origin, overrides)
    expected = best_naming([NAMES], config, slices)
    model = assemble(
        config, expected, slices, where=str(folder), layout="meta", family=family, kv_heads_may_repeat=True
    )
    return replace(model, tokenizer=tokenizer, generation=generation, warnings=(*guesses, *model.warnings))


def read_ranks(folder: Location, query_rows: int) -> dict[str, list[Tensor]]:
    """The slices of each tensor. The rows of q that one rank holds tell how many ranks there must be."""

    def files(total: int) -> list[Location]:
        return require_files(folder, (f"consolidated.{index:02}.pth" for index in range(total)))

    ranks = {str(file): read_state_dict(file) for file in files(count_numbered(folder, _RANK_FILE) or 1)}
    name, first = next(iter(ranks.items()))
    total, rest = divmod(query_rows, matrix(first, NAMES.name_of("attn.q", layer=0), name).rows)
    if len(ranks) < total < limits.RANKS and not rest:
        files(total)  # This names those that are missing.
    return slices_by_name(ranks)


def _config(params: Fields, slices: Slices, overrides: Overrides) -> tuple[dict[str, Any], list[str]]:
    first_rank = {name: each[0] for name, each in slices.items()}
    gate = NAMES.name_of("mlp.gate", layer=0)
    values = common_values(params, 0, _embedding_rows(slices, params.get("dim", count))) | {
        "model_type": "llama",
        "intermediate_size": matrix(first_rank, gate, params.origin).rows * len(slices[gate]),
        "rope_theta": params.get("rope_theta", number, 1e4),
    }
    size, guesses = (values["hidden_size"], values["num_hidden_layers"]), []
    if params.get("use_scaled_rope", boolean, False):
        # Meta's code has 8 for every model, but the published configs of Llama 3.2 1B and 3B have 32.
        stated = params.get("rope_scaling_factor", number, None)
        factor = stated or (32.0 if size in _LLAMA32_SIZES else 8.0)
        values["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": factor,
            "low_freq_factor": 1.0,
            "high_freq_factor": params.get("rope_high_freq_factor", number, 4.0),
            "original_max_position_embeddings": 8192,
        }
        if not stated:
            guesses += guess(overrides, "rope_scaling.factor", factor, "the rope scaling factor")
    if not stated_context(params):
        context = values["max_position_embeddings"] = _likely_context(values)
        guesses += guess(overrides, "max_position_embeddings", context, "the context length")
    if size == _LLAMA_405B and values["num_key_value_heads"] == 16:  # The release in 16 files counts the repeats.
        values["num_key_value_heads"] = 8
        guesses += guess(overrides, "num_key_value_heads", 8, "how many of its 16 kv heads differ")
    return values, guesses


def _embedding_rows(slices: Slices, hidden_size: int) -> int:
    """Llama 3 splits its embedding by rows, but Llama 1 and 2 by columns."""
    embedding = slices.get(NAMES.name_of("embed"))
    if not embedding:
        return 0
    return embedding[0].rows * (len(embedding) if embedding[0].columns == hidden_size else 1)


def _likely_context(values: dict[str, Any]) -> int:
    if "rope_scaling" in values:
        return 131072
    if values["rope_theta"] == 5e5 or (values["vocab_size"] or 0) >= _LLAMA3_VOCABULARY:
        return 8192
    if values["rope_theta"] == 1e6:
        return 16384  # Code Llama
    return 2048 if values["rms_norm_eps"] == 1e-6 else 4096


def _tokenizer(folder: Location, vocabulary: int) -> Tokenizer | None:
    """All sizes of Llama 1 and 2 share a sentencepiece file, one folder up."""
    if (own := find_tokenizer(folder)) or vocabulary >= _LLAMA3_VOCABULARY:
        return own
    return find_tokenizer(folder.parent / "tokenizer.model")


def _token_ids(values: dict[str, Any], tokenizer: Tokenizer | None) -> dict[str, Any]:
    """A real model's ids follow from its vocabulary, which spares parsing the tokenizer."""
    if (values["vocab_size"] or 0) >= _LLAMA3_VOCABULARY:
        return _llama3_ids(LLAMA3_RANKS, "rope_scaling" in values)
    with contextlib.suppress(InputError):  # A damaged tokenizer stops only the targets that need one.
        if tokenizer and tokenizer.kind == "tiktoken" and tokenizer.bos_id is not None:
            return _llama3_ids(tokenizer.bos_id, "rope_scaling" in values)
        if tokenizer and tokenizer.kind != "sentencepiece":
            return {}
    return {"bos_token_id": 1, "eos_token_id": [2]}


def _llama3_ids(first: int, since_3_1: bool) -> dict[str, Any]:
    """The ends of a text, of a message to a tool and of a turn: no file tells a base model from a chat model."""
    return {"bos_token_id": first, "eos_token_id": [first + offset for offset in ((1, 8, 9) if since_3_1 else (1, 9))]}


READER = Reader("meta", detect, read)
