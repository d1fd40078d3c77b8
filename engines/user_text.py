"""The text of `--calibrate` and `--verify-text`, cut into sequences of tokens.

It is a file of plain text, JSON lines or a JSON array, or from Python a list.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..canonical.tokenizer import Tokenizer
from ..canonical.tokenizer.chat import render_chats
from ..common import limits
from ..common.errors import InputError
from ..runtime_formats.checksums import sha256_of
from ..runtime_formats.text import open_text, read_in_parts
from ..storage.local import LocalLocation

SEQUENCE_TOKENS = 512
_RECORDS_AT_ONCE = 64
"""Rendering chats starts a process."""
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_ARRAY_START = re.compile(r'\s*\[\s*(\{\s*"|"([^"\\]|\\.)*"\s*(,|\]\s*\Z))')
_FORMS = "Give objects with `text` or `messages`, as an array or with one such object a line, or give plain text."

Record = str | dict[str, Any]
"""A text, or a chat as the variables of a template."""


@dataclass(frozen=True)
class UserText:
    """A file of any length, which is read in parts and more than once; or a list."""

    source: str | tuple[Any, ...]
    flag: str

    def __post_init__(self) -> None:
        if isinstance(self.source, str) and os.path.exists(self.source) and not os.path.isfile(self.source):
            raise InputError(f"{self} is a folder or a pipe. Give a file.")

    def __str__(self) -> str:
        return f"{self.flag} {self.source}" if isinstance(self.source, str) else f"The list in {self.flag}"

    @property
    def name(self) -> str:
        return self.source if isinstance(self.source, str) else f"the list in {self.flag}"

    def sha256(self) -> str:
        if isinstance(self.source, str):
            return sha256_of(LocalLocation(self.source).open())
        return hashlib.sha256(json.dumps(list(self._records() or ()), default=str).encode()).hexdigest()

    def is_empty(self) -> bool:
        """It reads the whole file, so a fault in any line is raised."""
        texts = self._records() or self._parts()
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
        records = self._records()
        if records is None:
            yield self._parts(), False
            return
        while batch := list(itertools.islice(records, _RECORDS_AT_ONCE)):
            chats = [record for record in batch if isinstance(record, dict)]
            if chats and not tokenizer.chat_template:
                raise InputError(f"{self} has `messages`, but the model has no chat template. Give `text`.")
            rendered = iter(render_chats(tokenizer, chats, f"Correct the messages in {self.name}.") if chats else ())
            for record in batch:
                text = record if isinstance(record, str) else next(rendered)
                yield [text.encode(errors="replace").decode()], isinstance(record, dict)  # JSON may hold half an emoji.

    def _parts(self) -> Iterator[str]:
        return read_in_parts(self.name, self.flag)

    def _records(self) -> Iterator[Record] | None:
        """None for plain text."""
        if not isinstance(self.source, str):
            return self._items(self.source)
        start = next(filter(None, map(str.lstrip, self._parts())), "")
        has_suffix = self.source.lower().endswith(_JSON_SUFFIXES)
        if _ARRAY_START.match(start) or (has_suffix and start.startswith("[")):
            return self._items(self._array())
        if has_suffix or (start.startswith("{") and _is_json(next(self._lines())[1])):
            return itertools.starmap(self._line_record, self._lines())
        return None

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Those that are not blank, with their numbers."""
        with open_text(self.name, self.flag) as file:
            yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())

    def _array(self) -> Any:
        if os.path.getsize(self.name) > limits.JSON_BYTES:
            raise InputError(
                f"{self} is a JSON array of over {limits.JSON_BYTES >> 20} MiB, the limit. "
                "Save it as JSON lines, which may be of any length."
            )
        try:
            return json.loads("".join(self._parts()))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self} is not one JSON array ({error}). Give that, or one object a line.") from None

    def _items(self, items: Iterable[Any]) -> Iterator[Record]:
        return (self._record(item, f"Item {number}") for number, item in enumerate(items, 1))

    def _line_record(self, number: int, line: str) -> Record:
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it nests too deep")
            raise InputError(f"Line {number} of {self.name} is not valid JSON ({cause}). {_FORMS}") from None
        return self._record(value, f"Line {number}")

    def _record(self, value: Any, place: str) -> Record:
        match value:
            case {"messages": [dict(), *_] as messages}:
                return {"messages": messages, "tools": value.get("tools"), "add_generation_prompt": False}
            case [{"role": str()}, *_]:
                return self._record({"messages": value}, place)
            case {"text": str(text)} | str(text):
                return text
        raise InputError(f"{place} of {self.name} has no `text` or `messages`. {_FORMS}")


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
