"""The keys about a model's text: its tokenizer, the tokens that start and stop it, and its sampling defaults."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...canonical.model import Model
from ...canonical.tokenizer import Tokenizer
from ...common.coded import Coded
from ...common.errors import listing
from .statement import Statement
from .vocabulary import state_vocabulary

SAMPLING = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}
_STOP_KEYS = ("eos", "eot", "eom")
_STOPS_BY_SPELLING = {
    *("</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<end_of_turn>"),
    *("<|eot_id|>", "<|eom_id|>", "<|return|>", "<|call|>"),
}
"""llama.cpp stops at these whatever the file says."""


def text_statement(model: Model) -> Statement:
    """Its keys have their whole names."""
    statement, tokenizer, generation = Statement(), model.tokenizer, model.generation
    keys, rows = statement.keys, model.config.vocab_size
    for setting, name in SAMPLING.items():
        if isinstance(value := generation.settings.get(setting), int | float):
            keys[f"general.sampling.{name}"] = float(value)
    if isinstance(top_k := generation.settings.get("top_k"), int) and 0 <= top_k < 2**31:
        keys["general.sampling.top_k"] = np.int32(top_k)
    if tokenizer is None:
        keys["tokenizer.ggml.model"] = "none"
        message = "The source has no tokenizer, so llama.cpp takes only token ids. --tokenizer PATH adds one."
        statement.caveats.append(Coded("no-tokenizer", message))
        return statement
    state_vocabulary(tokenizer, rows, statement)
    roles = {
        "bos": generation.bos_id if tokenizer.bos_id is None else tokenizer.bos_id,
        "unknown": tokenizer.unk_id,
        "padding": generation.pad_id if tokenizer.pad_id is None else tokenizer.pad_id,
    }
    keys |= {f"tokenizer.ggml.{role}_token_id": id for role, id in roles.items() if id is not None and 0 <= id < rows}
    keys["tokenizer.ggml.add_bos_token"] = tokenizer.adds_bos
    stop_ids = [
        id for id in dict.fromkeys((tokenizer.eos_id, *generation.stop_ids)) if id is not None and 0 <= id < rows
    ]
    _state_stops(stop_ids, tokenizer, statement)
    if tokenizer.chat_template:
        keys["tokenizer.chat_template"] = tokenizer.chat_template
    return statement


def _state_stops(stop_ids: Sequence[int], tokenizer: Tokenizer, statement: Statement) -> None:
    """llama.cpp has three keys for them. The whole list is under a key of Ollama's."""
    if not stop_ids:
        message = "The model names no end token, so llama.cpp will assume one, and stop there."
        statement.caveats.append(Coded("no-end-token", message))
        return
    known = {id for id in stop_ids if id < tokenizer.size and tokenizer.spellings[id] in _STOPS_BY_SPELLING}
    ordered = [stop_ids[0], *sorted(stop_ids[1:], key=known.__contains__)]
    statement.keys |= {f"tokenizer.ggml.{name}_token_id": id for name, id in zip(_STOP_KEYS, ordered, strict=False)}
    statement.keys["tokenizer.ggml.eos_token_ids"] = np.array(stop_ids, np.int32)
    if missed := [id for id in ordered[len(_STOP_KEYS) :] if id not in known]:
        message = (
            f"llama.cpp takes three stop ids, so it does not stop at {listing(missed)}. Give them as stop strings."
        )
        statement.caveats.append(Coded("stop-ids-lost", message))
