"""Ollama's Modelfile. Its syntax has no escapes, so each kind of text is quoted in the way that keeps it whole."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

_QUOTES = '"""'
_ENDS_THE_QUOTES = re.compile(r'(?<=""")([ \t]*)\n')


@dataclass(frozen=True)
class Modelfile:
    files: Sequence[str]
    """The names of the GGUF files beside it: the model, or its parts, and any projector."""
    requires: str | None = None
    """The first release of Ollama that does all that the model needs."""
    template: str | None = None
    stops: Sequence[str] = ()
    parameters: Mapping[str, float] = field(default_factory=dict)
    licences: Sequence[str] = ()

    def to_bytes(self) -> bytes:
        """Each name and each stop string must be one that `can_hold`."""
        lines = [f"FROM {_quoted(f'./{name}')}" for name in self.files]
        if self.requires:
            lines.append(f"REQUIRES {self.requires}")
        lines += [f"PARAMETER stop {_quoted(stop)}" for stop in self.stops]
        lines += [f"PARAMETER {name} {value}" for name, value in self.parameters.items()]
        if self.template:
            lines.append(f"TEMPLATE {_quoted(self.template)}")
        lines += [f"LICENSE {_quoted(part)}" for licence in self.licences for part in _parts(licence)]
        return "".join(f"{line}\n" for line in lines).encode()


def can_hold(text: str) -> bool:
    """Ollama drops what cannot be printed, and takes three quotes at the end of a line for the end of the text."""
    return all(map(_is_kept, text)) and not _ENDS_THE_QUOTES.search(text.replace("\r", "\n"))


def _is_kept(character: str) -> bool:
    return character.isprintable() or character in "\t\r\n"


def _quoted(text: str) -> str:
    return text if re.fullmatch(r"[\w./-]+", text, re.ASCII) else f"{_QUOTES}{text}{_QUOTES}"


def _parts(licence: str) -> Iterator[str]:
    """Cut after each line that ends in three quotes. Ollama shows the parts with line breaks between them."""
    printable = "".join(each if _is_kept(each) else " " for each in licence)
    yield from filter(None, _ENDS_THE_QUOTES.sub("\\1\0", printable).split("\0"))
