"""The sentencepiece model file, read and written. It is a protobuf."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from ..common import limits
from ..common.errors import InputError, UnsupportedError
from .protobuf import fields_of, message

# From sentencepiece_model.proto: the fields of the model, a piece, the trainer's spec and the normalizer's.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_ALGORITHM, _SPACE_AS_SUFFIX, _BYTE_FALLBACK, _BOS_ID = 3, 24, 35, 41
_CHARACTER_MAP, _LEADING_SPACE, _SQUEEZE_SPACES, _MARK_SPACES = 2, 3, 4, 5
_UNIGRAM, _BPE = 1, 2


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
            message({_TEXT: text.encode(), _SCORE: float(score), _KIND: kind}) for text, score, kind in self.pieces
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
        specs = message({_TRAINER: message(trainer), _NORMALIZER: message(normalizer)})
        data = bytearray()  # A list of as many small parts would take ten times the memory.
        for piece in pieces:
            data += message({_PIECE: piece})
        return bytes(data + specs)


def is_sentencepiece(data: bytes) -> bool:
    """Such a file opens with a piece, which opens with its text."""
    return data[:1] == data[2:3] == b"\n"


def parse_sentencepiece(data: bytes, origin: str) -> SentencePieceModel:
    limits.within(f"The size of {origin}", len(data), limits.SENTENCEPIECE_BYTES)
    try:
        pieces, others = [], {}
        for number, value in fields_of(data):
            if number == _PIECE:
                pieces.append(_piece(value))
            else:
                others[number] = value
        trainer, normalizer = (dict(fields_of(others[number])) for number in (_TRAINER, _NORMALIZER))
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
    fields = dict(fields_of(data))
    (score,) = struct.unpack("<f", fields.get(_SCORE, bytes(4)))
    if not math.isfinite(score):
        raise ValueError("no score")
    return Piece(fields[_TEXT].decode(), score, fields.get(_KIND, Kind.NORMAL))
