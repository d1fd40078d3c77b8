"""How vocabularies spell bytes."""

from __future__ import annotations

import codecs
import re
from typing import Literal, NamedTuple

Spelling = Literal["byte-level", "sentencepiece", "word-suffix"]
SPACE = "▁"
"""Sentencepiece's spelling of a space."""
WORD_END = "</w>"

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_SHIFTED = {byte: 256 + n for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
_CHARACTERS = "".join(chr(_SHIFTED.get(byte, byte)) for byte in range(256))
_BYTES = codecs.charmap_build(_CHARACTERS)
_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")


class Token(NamedTuple):
    spelling: str
    data: bytes
    """The exact bytes that it stands for. They need not be valid UTF-8."""
    kind: Literal["normal", "byte", "added", "special"]
    """A byte token is spelled `<0x41>`. Added and special ones are matched in text as they are."""


def spell_bytes(data: bytes) -> str:
    """The byte-level spelling: one printable character for each byte."""
    return codecs.charmap_decode(data, "strict", _CHARACTERS)[0]


def read_token(text: str, spelling: Spelling) -> Token:
    """What an entry of a model's own vocabulary stands for."""
    if spelling == "byte-level":
        try:
            return Token(text, codecs.charmap_encode(text, "strict", _BYTES)[0], "normal")
        except UnicodeEncodeError:  # Not in the byte alphabet, so decoders pass it through.
            return Token(text, text.encode(), "normal")
    if spelling == "word-suffix":
        return Token(text, text.replace(WORD_END, " ").encode(), "normal")
    if _BYTE_PIECE.fullmatch(text):
        return Token(text, bytes.fromhex(text[3:5]), "byte")
    return Token(text, text.replace(SPACE, " ").encode(), "normal")


def read_added_token(text: str, special: bool, spelling: Spelling) -> Token:
    """Added tokens are literal text: they never go through the byte alphabet."""
    if special:
        return Token(text, text.encode(), "special")
    return Token(text, (text.replace(SPACE, " ") if spelling == "sentencepiece" else text).encode(), "added")
