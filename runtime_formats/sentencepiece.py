"""The sentencepiece model file, read and written.

It is a protobuf with three kinds of field, which is not worth a dependency on protobuf and on generated code.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from ..common import limits
from ..common.errors import InputError, UnsupportedError

# From sentencepiece_model.proto: the fields of the model, a piece, the trainer's spec and the normalizer's.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_ALGORITHM, _SPACE_AS_SUFFIX, _BYTE_FALLBACK, _BOS_ID = 3, 24, 35, 41
_CHARACTER_MAP, _LEADING_SPACE, _SQUEEZE_SPACES, _MARK_SPACES = 2, 3, 4, 5
_UNIGRAM, _BPE = 1, 2
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Piece(NamedTuple):
    text: str
    score: float
    kind: int


@dataclass(frozen=True)
class SentencePieceModel:
    pieces: Sequence[Piece]
    unigram: bool
    """Else BPE."""
    byte_fallback: bool
    leading_space: bool
    squeeze_spaces: bool = False
    character_map: bytes = b""
    bos_id: int | None = None

    def to_bytes(self) -> bytes:
        pieces = (
            _message({_TEXT: text.encode(), _SCORE: float(score), _KIND: kind}) for text, score, kind in self.pieces
        )
        trainer = {
            _ALGORITHM: _UNIGRAM if self.unigram else _BPE,
            _BYTE_FALLBACK: self.byte_fallback,
            _BOS_ID: 2**64 - 1 if self.bos_id is None else self.bos_id,
        }
        normalizer = {
            _CHARACTER_MAP: self.character_map,
            _LEADING_SPACE: self.leading_space,
            _SQUEEZE_SPACES: self.squeeze_spaces,
        }
        specs = _message({_TRAINER: _message(trainer), _NORMALIZER: _message(normalizer)})
        return b"".join(_message({_PIECE: piece}) for piece in pieces) + specs


def is_sentencepiece(data: bytes) -> bool:
    """Such a file opens with a piece, which opens with its text."""
    return data[:1] == data[2:3] == b"\n"


def parse_sentencepiece(data: bytes, origin: str) -> SentencePieceModel:
    limits.within(f"The size of {origin}", len(data), limits.SENTENCEPIECE_BYTES)
    try:
        fields = list(_fields(data))
        pieces = [_piece(value) for number, value in fields if number == _PIECE]
        trainer, normalizer = (dict(_fields(dict(fields)[number])) for number in (_TRAINER, _NORMALIZER))
        bos_id = trainer.get(_BOS_ID, 1)
        bos_id = bos_id if bos_id < len(pieces) else None  # None is -1, which reads as a huge number.
    except (ValueError, LookupError, TypeError, AttributeError, struct.error):
        raise InputError(f"{origin} is a damaged or cut-off sentencepiece model. Download it again.") from None
    algorithm = trainer.get(_ALGORITHM, _UNIGRAM)
    if algorithm not in (_UNIGRAM, _BPE) or trainer.get(_SPACE_AS_SUFFIX) or not normalizer.get(_MARK_SPACES, True):
        raise UnsupportedError(
            f"{origin} is not a BPE or unigram sentencepiece model that marks the space before each word. "
            "Give the model's tokenizer.json with --tokenizer PATH."
        )
    return SentencePieceModel(
        pieces,
        unigram=algorithm == _UNIGRAM,
        byte_fallback=bool(trainer.get(_BYTE_FALLBACK)),
        leading_space=bool(normalizer.get(_LEADING_SPACE, True)),
        squeeze_spaces=bool(normalizer.get(_SQUEEZE_SPACES, True)),
        character_map=normalizer.get(_CHARACTER_MAP, b""),
        bos_id=bos_id,
    )


def _piece(data: bytes) -> Piece:
    fields = dict(_fields(data))
    (score,) = struct.unpack("<f", fields.get(_SCORE, bytes(4)))
    if not math.isfinite(score):
        raise ValueError("no score")
    return Piece(fields[_TEXT].decode(), score, fields.get(_KIND, Kind.NORMAL))


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number with its value: an integer, or bytes."""
    at = 0
    while at < len(data):
        key, at = _read_varint(data, at)
        if key & 7 == _VARINT:
            value, at = _read_varint(data, at)
            yield key >> 3, value
            continue
        size, at = _read_varint(data, at) if key & 7 == _BYTES else ({_FIXED64: 8, _FIXED32: 4}[key & 7], at)
        if at + size > len(data):
            raise ValueError("cut off")
        yield key >> 3, data[at : at + size]
        at += size


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    if data[at] < 128:
        return data[at], at + 1
    value = 0
    for n in range(10):
        value |= (data[at + n] & 127) << 7 * n
        if data[at + n] < 128:
            return value, at + n + 1
    raise ValueError("too long")


def _message(fields: dict[int, Any]) -> bytes:
    parts = []
    for number, value in fields.items():
        if isinstance(value, bytes):
            parts += [_varint(number << 3 | _BYTES), _varint(len(value)), value]
        elif isinstance(value, float):
            parts += [_varint(number << 3 | _FIXED32), struct.pack("<f", value)]
        else:
            parts += [_varint(number << 3 | _VARINT), _varint(value)]
    return b"".join(parts)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
