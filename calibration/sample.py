"""The calibration data: a file of plain text or of JSON lines, cut into sequences of tokens."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..canonical.model import Model
from ..canonical.tokenizer import Tokenizer
from ..canonical.tokenizer.chat import render_chats
from ..common.errors import InputError
from ..runtime_formats.text import read_in_parts

SEQUENCE_TOKENS = 512
_CHATS_AT_ONCE = 64


@dataclass(frozen=True)
class Sample:
    sequences: list[list[int]]
    sha256: str
    """Of the whole file."""

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))


def read_sample(path: str, model: Model, most_tokens: int) -> Sample:
    """The first tokens of the file. Each record, and each `SEQUENCE_TOKENS` of a long one, starts a new sequence."""
    tokenizer = model.require_tokenizer("--calibrate")
    length, sequences, room = min(SEQUENCE_TOKENS, model.config.context), [], most_tokens
    first = [tokenizer.bos_id] if tokenizer.adds_bos and tokenizer.bos_id is not None else []
    for ids in itertools.chain.from_iterable(_cut(each, first, length) for each in _documents(path, tokenizer)):
        sequences.append(ids[:room])
        if (room := room - len(ids)) <= 0:
            break
    if not sequences:
        raise InputError(f"--calibrate {path} holds no text. Give it some of what the model will see in use.")
    if (largest := max(map(max, sequences))) >= model.config.vocab_size:
        raise InputError(
            f"--calibrate {path} has the token {largest}, which has no embedding. Remove it from the text."
        )
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return Sample(sequences, digest.hexdigest())


Document = tuple[Iterator[int], bool]
"""Its tokens, and whether it is a chat, whose template has put the special tokens in."""


def _cut(document: Document, first: list[int], length: int) -> Iterator[list[int]]:
    ids, is_chat = document
    start = [] if is_chat else first
    while sequence := list(itertools.islice(ids, length - len(start))):
        yield start + sequence
        start = first


def _documents(path: str, tokenizer: Tokenizer) -> Iterator[Document]:
    def encoded(text: str) -> list[int]:
        return tokenizer.encode(text, add_bos=False)

    if not _is_json_lines(path):
        yield (id for part in read_in_parts(path, "--calibrate") if part.strip() for id in encoded(part)), False
        return
    records = _records(path)
    while batch := list(itertools.islice(records, _CHATS_AT_ONCE)):
        chats = [record for record in batch if not isinstance(record, str)]
        if chats and not tokenizer.chat_template:
            raise InputError(f"--calibrate {path} has `messages`, but the model has no chat template. Give `text`.")
        rendered = iter(render_chats(tokenizer, chats, f"Correct the messages in {path}.") if chats else ())
        for record in batch:
            is_text = isinstance(record, str)
            yield iter(encoded(record if isinstance(record, str) else next(rendered))), not is_text


def _lines(path: str) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    number, rest = 0, ""
    for part in itertools.chain(read_in_parts(path, "--calibrate"), ["\n"]):
        *whole, rest = (rest + part).split("\n")
        yield from ((at, line) for at, line in enumerate(whole, number + 1) if line.strip())
        number += len(whole)


def _is_json_lines(path: str) -> bool:
    if path.lower().endswith((".jsonl", ".ndjson", ".json")):
        return True
    try:
        return isinstance(json.loads(next(_lines(path))[1]), dict)
    except (StopIteration, ValueError, RecursionError):
        return False


def _records(path: str) -> Iterator[str | dict[str, Any]]:
    """Each line's text, or its chat as the variables of a template."""
    for number, line in _lines(path):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        match record:
            case {"messages": [dict(), *_] as messages}:
                yield {"messages": messages, "tools": record.get("tools"), "add_generation_prompt": False}
            case {"text": str(text)}:
                yield text.encode(errors="replace").decode()
            case _:
                raise InputError(
                    f"Line {number} of {path} is not a JSON object with `text` or `messages`. "
                    "Give one such object a line, or plain text."
                )
