"""The tokenizer twice over: upstream's table of bytes, and the whole tokenizer.json for exact ids."""

from __future__ import annotations

import json
from typing import NamedTuple

import numpy as np

from ...canonical.model import DecoderModel
from ...canonical.tokenizer import Token
from ...common.coded import Coded
from ...common.errors import listing
from ...tensors.compose import from_array
from ...tensors.dtypes import U8
from ...tensors.tensor import Tensor
from .tokenizer_support import unimplemented_steps


class PackedTokenizer(NamedTuple):
    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    warnings: list[Coded]


def pack_tokenizer(model: DecoderModel) -> PackedTokenizer:
    tokenizer, rows = model.require_tokenizer("yalm"), model.config.vocab_size
    tokens, table = tokenizer.each_token(), bytearray()
    for _ in range(rows):
        table += _table_entry(next(tokens, None)) + b"\0"
    contents: dict[str, bytes | bytearray] = {"tokenizer.tokens": table, "tokenizer.json": tokenizer.json()}

    stated = (*model.generation.stop_ids, tokenizer.eos_id)
    stop_ids = list(dict.fromkeys(id for id in stated if id is not None and id < rows))
    bos_id = model.generation.bos_id if tokenizer.bos_id is None else tokenizer.bos_id
    bos_ids = [bos_id] if bos_id is not None and bos_id < rows else []
    config = {
        "bos_id": tokenizer.bos_id,
        "eos_id": tokenizer.eos_id,
        "add_bos": tokenizer.adds_bos,
        "stop_ids": stop_ids,
        "chat_template": tokenizer.chat_template,
    }
    metadata = {
        "bos_token_id": str([*bos_ids, *stop_ids, 0][0]),
        "eos_token_id": str([*stop_ids, *bos_ids, 0][0]),
        "tokenizer_config": json.dumps(config),
    }
    warnings = []
    if steps := unimplemented_steps(tokenizer.pipeline):
        warnings.append(
            Coded(
                "engine-tokenizer",
                f"The C++ engine does not implement this tokenizer's {listing(steps)}. `weightcast run` still gives "
                "exact ids, but the standalone program falls back to longest match, which costs accuracy.",
            )
        )
    tensors = {name: from_array(np.frombuffer(data, U8)) for name, data in contents.items()}
    return PackedTokenizer(tensors, metadata, warnings)


def _table_entry(token: Token | None) -> bytes:
    if token is None:
        return b""
    return token.spelling.encode() if token.kind == "byte" else token.data.replace(b"\0", b"\a")
