"""The keys about a model's text: its tokenizer, the tokens that start and stop it, and its sampling defaults."""

from __future__ import annotations

import re

import numpy as np

from ...canonical.model import DecoderModel
from ...canonical.tokenizer import Tokenizer
from ...common.errors import UnsupportedError
from .statement import Statement
from .stops import state_stops
from .vocabulary import state_vocabulary

SAMPLING = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}


def text_statement(model: DecoderModel, tokenizer: Tokenizer) -> Statement:
    """Its keys have their whole names."""
    statement, generation = Statement(), model.generation
    keys, rows = statement.keys, model.config.vocab_size
    for setting, name in SAMPLING.items():
        if isinstance(value := generation.settings.get(setting), int | float):
            keys[f"general.sampling.{name}"] = float(value)
    if isinstance(top_k := generation.settings.get("top_k"), int) and 0 <= top_k < 2**31:
        keys["general.sampling.top_k"] = np.int32(top_k)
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
    state_stops(stop_ids, tokenizer, statement)
    _state_templates(tokenizer, statement)
    return statement


def _state_templates(tokenizer: Tokenizer, statement: Statement) -> None:
    if tokenizer.chat_template:
        statement.keys["tokenizer.chat_template"] = tokenizer.chat_template
    named = {re.sub(r"[^A-Za-z0-9]", "_", name): template for name, template in tokenizer.named_templates.items()}
    if len(named) < len(tokenizer.named_templates):
        raise UnsupportedError(
            f"{tokenizer.origin} has chat templates whose names differ only in characters that a GGUF key cannot hold. "
            "Name them with letters, digits and underscores."
        )
    if named:
        statement.keys |= {f"tokenizer.chat_template.{name}": template for name, template in named.items()}
        statement.keys["tokenizer.chat_templates"] = list(named)
