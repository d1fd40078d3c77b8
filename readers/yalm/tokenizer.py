"""The tokenizer in a file: the whole one if it is there, else upstream's longest match over its table."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import replace

from ...canonical.generation import Generation
from ...canonical.model import DecoderModel
from ...canonical.tokenizer import Settings, Spec, Token, Tokenizer, build
from ...canonical.tokenizer.spelling import spell_bytes
from ...common import limits
from ...common.coded import Coded
from ...common.errors import InputError
from ...common.fields import Fields, boolean, integer, list_of, text
from ...runtime_formats.checks import AGAIN
from ...runtime_formats.safetensors import read_safetensors
from ...runtime_formats.tokenizer_json import parse_tokenizer
from ...storage.location import Location
from ...tensors.dtypes import U8
from ...tensors.tensor import Tensor
from ..common.inventory import Inventory
from .config import embedded_json

GREEDY = "yalm's table"
"""The kind of a tokenizer that has no merges."""
_TURN_ENDS = (b"<|eot_id|>", b"<|end|>", b"<|im_end|>")
_BYTE_TOKEN = re.compile(rb"<0x([0-9A-F]{2})>")


def with_text(model: DecoderModel, inventory: Inventory, metadata: Fields) -> DecoderModel:
    """The model with the file's tokenizer and stop ids."""
    rows = model.config.vocab_size
    stored_table = _claim_bytes(inventory, "tokenizer.tokens")
    table = _entries(stored_table)
    if len(table) != rows:
        raise InputError(f"{metadata.origin}: tokenizer.tokens has {len(table):,} entries, not {rows:,}. {AGAIN}")
    bos, eos = (_ids(metadata, key, rows) for key in ("bos_token_id", "eos_token_id"))
    if inventory.peek("tokenizer.json"):
        return _with_whole(model, _claim_bytes(inventory, "tokenizer.json"), metadata, stored_table, bos, eos)
    turn_end = [id for id, entry in enumerate(table) if entry in _TURN_ENDS][-1:]
    generation = Generation(next(iter(bos), None), tuple(dict.fromkeys([*eos, *turn_end])))
    settings = Settings({"bos": generation.bos_id, "eos": next(iter(eos), None)}, adds_bos=True)
    load = functools.partial(_longest_match, table, {*bos, *generation.stop_ids})
    tokenizer = Tokenizer(GREEDY, metadata.origin, load, lambda: settings)
    return replace(model, tokenizer=tokenizer, generation=generation, warnings=tuple(_losses(metadata, bos, eos)))


def _losses(metadata: Fields, bos: list[int], eos: list[int]) -> Iterator[str]:
    yield Coded(
        "longest-match",
        f"{metadata.origin} stores no merges and no chat template, so text is split by longest match, which "
        "models answer worse. Restore the model's own tokenizer with --tokenizer PATH.",
    )
    if len(bos) != 1 or len(eos) != 1:
        yield Coded(
            "yalm-token-ids",
            f"{metadata.origin} does not have one bos_token_id and one eos_token_id, which crashes yalm.",
        )


def read_table(file: Location) -> list[bytes]:
    """Upstream's table, from a file that has been found sound."""
    return _entries(read_safetensors(file).tensors["tokenizer.tokens"])


def _entries(table: Tensor) -> list[bytes]:
    return table.numpy().tobytes().removesuffix(b"\0").split(b"\0")


def entry_of(token: Token | None) -> bytes:
    """How the table spells a token."""
    if token is None:
        return b""
    return token.spelling.encode() if token.kind == "byte" else token.data.replace(b"\0", b"\x07")


def _with_whole(
    model: DecoderModel, file: Tensor, metadata: Fields, table: Tensor, bos: list[int], eos: list[int]
) -> DecoderModel:
    origin = metadata.origin
    fields = Fields(embedded_json(metadata, "tokenizer_config"), origin, "tokenizer_config.")
    roles = {role: fields.get(f"{role}_id", integer, None) for role in ("bos", "eos")}
    settings = Settings(roles, fields.get("add_bos", boolean), fields.get("chat_template", text, None))
    generation = Generation(roles["bos"], fields.get("stop_ids", list_of(integer)))
    wrong_bos = generation.bos_id is not None and bos != [generation.bos_id]
    if wrong_bos or len(eos) != 1 or (generation.stop_ids and eos[0] not in (*generation.stop_ids, roles["eos"])):
        raise InputError(f"{origin}: bos_token_id or eos_token_id contradicts tokenizer_config. {AGAIN}")

    def load() -> Spec:
        return parse_tokenizer(file.numpy().tobytes(), file.label)

    def check_table() -> tuple[()]:
        tokens = tokenizer.each_token()
        for id, entry in enumerate(_entries(table)):
            if entry != (expected := entry_of(next(tokens, None))):
                raise InputError(
                    f"{origin}: id {id} is {entry!r} in tokenizer.tokens, but {expected!r} in tokenizer.json. {AGAIN}"
                )
        return ()

    tokenizer = Tokenizer("tokenizer.json", origin, load, lambda: settings)
    return replace(model, tokenizer=tokenizer, generation=generation, checks=(check_table,))


def _longest_match(table: list[bytes], special: set[int]) -> Spec:
    """WordPiece over bytes is upstream's rule, given the whole text as one word and no mark on continuations."""
    fallbacks = {
        id: bytes.fromhex(m[1].decode()) for id, entry in enumerate(table) if (m := _BYTE_TOKEN.fullmatch(entry))
    }
    vocab = {spell_bytes(data): id for id, data in fallbacks.items()}
    vocab |= {spell_bytes(entry): id for id, entry in enumerate(table) if entry and id not in fallbacks}
    model = {
        "type": "WordPiece",
        "vocab": vocab,
        "unk_token": min(vocab, key=vocab.__getitem__, default=""),
        "continuing_subword_prefix": "",
        "max_input_chars_per_word": limits.JSON_BYTES,
    }
    spec = build.byte_level(model, [spelling for spelling, id in vocab.items() if id in special])
    spec["pre_tokenizer"]["use_regex"] = False
    return spec


def _claim_bytes(inventory: Inventory, name: str) -> Tensor:
    stored = inventory.peek(name)
    size = stored.size if stored else 0
    limits.within(f"The size of {name} in {inventory.origin}", size, limits.JSON_BYTES)
    return inventory.claim(name, (size,), [U8])


def _ids(metadata: Fields, key: str, rows: int) -> list[int]:
    """Upstream's converter writes whatever the config had: "2", "[1, 2]" or "None"."""
    ids = [int(digits) for digits in re.findall(r"\d{1,18}", metadata.get(key, text))]
    if any(id >= rows for id in ids):
        raise InputError(f"{metadata.origin}: {key} lies outside the vocabulary of {rows:,}. {AGAIN}")
    return ids
