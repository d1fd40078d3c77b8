"""The text that `--calibrate` and `--verify-text` name, plain or as JSON lines, cut into sequences of tokens."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..canonical.tokenizer import Tokenizer
from ..canonical.tokenizer.chat import render_chats
from ..common.errors import InputError
from ..runtime_formats.text import read_in_parts

SEQUENCE_TOKENS = 512
_RECORDS_AT_ONCE = 64
"""Rendering chats starts a process."""

Record = str | dict[str, Any]
"""A text, or a chat as the variables of a template."""


@dataclass(frozen=True)
class UserText:
    """A file of any length. It is read in parts, and more than once."""

    path: str
    flag: str

    def __post_init__(self) -> None:
        if os.path.exists(self.path) and not os.path.isfile(self.path):
            raise InputError(f"{self} is a folder or a pipe. Give a file.")

    def __str__(self) -> str:
        return f"{self.flag} {self.path}"

    def is_empty(self) -> bool:
        """It reads the whole file, so a fault in any line is raised."""
        texts: Iterable[Record] = self._records() if self._is_json_lines() else self._parts()
        return not sum(isinstance(each, dict) or bool(each.strip()) for each in texts)

    def sequences(self, tokenizer: Tokenizer, context: int) -> Iterator[list[int]]:
        """Each record, and each `SEQUENCE_TOKENS` of a long one, starts a new sequence."""
        length, first = min(SEQUENCE_TOKENS, context), tokenizer.encode("")
        for parts, is_chat in self._documents(tokenizer):
            ids = (id for part in parts if part.strip() for id in tokenizer.encode(part, add_bos=False))
            start = [] if is_chat else first  # A template writes its own start token.
            while sequence := list(itertools.islice(ids, length - len(start))):
                yield start + sequence
                start = first

    def _documents(self, tokenizer: Tokenizer) -> Iterator[tuple[Iterable[str], bool]]:
        """Each in parts, and whether it is a chat."""
        if not self._is_json_lines():
            yield self._parts(), False
            return
        records = self._records()
        while batch := list(itertools.islice(records, _RECORDS_AT_ONCE)):
            chats = [record for record in batch if isinstance(record, dict)]
            if chats and not tokenizer.chat_template:
                raise InputError(f"{self} has `messages`, but the model has no chat template. Give `text`.")
            rendered = iter(render_chats(tokenizer, chats, f"Correct the messages in {self.path}.") if chats else ())
            for record in batch:
                text = record if isinstance(record, str) else next(rendered)
                yield [text.encode(errors="replace").decode()], isinstance(record, dict)  # JSON may hold half an emoji.

    def _parts(self) -> Iterator[str]:
        return read_in_parts(self.path, self.flag)

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Those that are not blank, with their numbers."""
        number, rest = 0, ""
        for part in itertools.chain(self._parts(), ["\n"]):
            *whole, rest = (rest + part).split("\n")
            yield from ((at, line) for at, line in enumerate(whole, number + 1) if line.strip())
            number += len(whole)

    def _is_json_lines(self) -> bool:
        if self.path.lower().endswith((".jsonl", ".ndjson", ".json")):
            return True
        return any(isinstance(_json_or_none(line), dict) for _, line in itertools.islice(self._lines(), 1))

    def _records(self) -> Iterator[Record]:
        for number, line in self._lines():
            match record := _json_or_none(line):
                case {"messages": [dict(), *_] as messages}:
                    yield {"messages": messages, "tools": record.get("tools"), "add_generation_prompt": False}
                case {"text": str(text)}:
                    yield text
                case _:
                    raise InputError(
                        f"Line {number} of {self.path} is not a JSON object with `text` or `messages`. "
                        "Give one such object a line, or plain text."
                    )


def _json_or_none(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
