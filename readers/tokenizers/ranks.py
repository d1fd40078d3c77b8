"""Tokenizers that list byte strings by rank: the tiktoken files of Llama 3 and Kimi, and Mistral's tekken.json."""

from __future__ import annotations

import base64
import functools
from array import array
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ...canonical.tokenizer import Spec, build, kimi
from ...canonical.tokenizer.spelling import spell_bytes
from ...common import limits
from ...common.errors import InputError, UnsupportedError
from ...common.fields import Fields, count, integer, text
from ...storage.location import Location
from .sidecars import Sidecars

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_RANKS, LLAMA3_SPECIALS = 128_000, 256
_KIMI_SPECIALS = 256
_LLAMA3_NAMES = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}
_LLAMA31_NAMES = _LLAMA3_NAMES | {4: "finetune_right_pad_id", 8: "eom_id", 10: "python_tag"}
_TEKKEN_NAMES = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
"""What a tekken.json without a list of its special tokens means."""


class _Table:
    """A tokenizer is read anew for each use, so its spellings and merges are kept as text, which is small."""

    def __init__(self, ranks: Mapping[str, int]) -> None:
        self._spellings = "\n".join(ranks)
        self._ids = array("q", ranks.values())

    def __len__(self) -> int:
        return len(self._ids)

    def ranks(self) -> dict[str, int]:
        return dict(zip(self._spellings.split("\n"), self._ids, strict=True))

    def merges(self) -> Iterator[str]:
        yield from filter(None, self._merge_lines.split("\n"))

    @functools.cached_property
    def _merge_lines(self) -> str:
        return "\n".join(map(str, build.merges_by_priority(self.ranks())))


def llama3(data: bytes, file: Location) -> Spec:
    """A tiktoken file holds neither its split pattern nor its special tokens, so it must be known whose it is."""
    ranks = _tiktoken_table(data, file)
    if len(ranks) > LLAMA3_RANKS or file.name.endswith(".tiktoken"):
        raise UnsupportedError(
            f"{file} is a tiktoken table, but not Llama 3's, so its split pattern and special tokens are unknown. "
            "Give the model's tokenizer.json with --tokenizer PATH."
        )
    params = Sidecars(file.parent).fields("params.json")
    names = _LLAMA3_NAMES if "dim" in params and not params.raw("use_scaled_rope") else _LLAMA31_NAMES
    reserved = (f"reserved_special_token_{n}" for n in range(LLAMA3_SPECIALS))
    special = {f"<|{names.get(n) or next(reserved)}|>": len(ranks) + n for n in range(LLAMA3_SPECIALS)}
    return _spec(ranks, special, LLAMA3_PATTERN, "<|begin_of_text|>")


def is_kimis(sidecars: Sidecars) -> bool:
    """Whether a tiktoken.model is for the class that Moonshot publishes with it."""
    return str(sidecars.config.raw("tokenizer_class")) == "TikTokenTokenizer"


def of_kimi(data: bytes, file: Location) -> Spec:
    """tokenizer_config.json names some of its reserved tokens. It adds no BOS."""
    ranks = _tiktoken_table(data, file)
    reserved = {f"<|reserved_token_{id}|>": id for id in range(len(ranks), len(ranks) + _KIMI_SPECIALS)}
    return _spec(ranks, reserved, kimi.PATTERN)


def _tiktoken_table(data: bytes, file: Location) -> _Table:
    limits.within(f"The line count of {file}", data.count(b"\n"), limits.VOCABULARY)
    try:
        return _parsed_table(data)
    except ValueError:
        raise InputError(
            f"{file} is neither a sentencepiece model nor a tiktoken table of ranks from 0. Download it again."
        ) from None


@functools.lru_cache(1)
def _parsed_table(data: bytes) -> _Table:
    return _ranks(filter(None, map(bytes.split, data.splitlines())), 0)


def tekken(values: Any, origin: str) -> Spec:
    """Special tokens come first, and the ranks beyond the vocabulary's size are not used."""
    file = Fields(values, origin)
    config = file.section("config")
    size, first = config.get("default_vocab_size", count), config.get("default_num_special_tokens", count)
    limits.within(f"The number of token ids in {origin}", max(size, first), limits.VOCABULARY)
    listed = [Fields(entry, origin, "special_tokens.") for entry in file.raw("special_tokens") or ()]
    names = {entry.get("rank", integer): entry.get("token_str", text) for entry in listed}
    names = names or dict(enumerate(_TEKKEN_NAMES.split()))
    special = {names.get(id, f"<SPECIAL_{id}>"): id for id in range(first)}
    ranks = _ranks(((entry["token_bytes"], entry["rank"]) for entry in values["vocab"][: size - first]), first)
    return _spec(ranks, special, config.get("pattern", text), "<s>")


def _ranks(entries: Iterable[Any], first_id: int) -> _Table:
    ranks = {spell_bytes(base64.b64decode(token, validate=True)): first_id + int(rank) for token, rank in entries}
    if not ranks or sorted(ranks.values()) != list(range(first_id, first_id + len(ranks))):
        raise ValueError("its ranks do not count up from 0")
    return _Table(ranks)


def _spec(table: _Table, special: Mapping[str, int], pattern: str, bos: str | None = None) -> Spec:
    """`ignore_merges`: these tokenizers take a word that is in the table whole, whatever merging would give."""
    model = build.bpe(table.ranks() | dict(special), table.merges(), ignore_merges=True)
    spec = build.byte_level(model, special, pattern=pattern)
    return spec | {"post_processor": build.prepending(bos, special[bos])} if bos else spec
