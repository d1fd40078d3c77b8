"""Sentencepiece model files.

Three kinds of field are all of protobuf that they use, which is not worth a dependency on it and on generated code.
"""

from __future__ import annotations

import base64
import re
import struct
from collections.abc import Iterator
from typing import Any

from ...canonical.errors import InputError, UnsupportedError
from ...canonical.tokenizer import Spec, build

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_UNIGRAM, _BPE = 1, 2
# Field numbers of sentencepiece_model.proto.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE, _SPACE_AS_SUFFIX, _BYTE_FALLBACK, _BOS_ID = 3, 24, 35, 41
_CHARACTER_MAP, _LEADING_SPACE, _SQUEEZE_SPACES, _MARK_SPACES = 2, 3, 4, 5


def looks_like(data: bytes) -> bool:
    """It opens with a piece, which opens with its text."""
    return data[:1] == data[2:3] == b"\n"


def read(data: bytes, origin: str) -> Spec:
    try:
        fields = list(_fields(data))
        pieces = [_piece(value) for number, value in fields if number == _PIECE]
        trainer, normalizer = (dict(_fields(dict(fields)[number])) for number in (_TRAINER, _NORMALIZER))
    except (ValueError, LookupError, TypeError, AttributeError, struct.error):
        raise InputError(f"{origin} is a damaged or cut-off sentencepiece model. Download it again.") from None
    algorithm = trainer.get(_MODEL_TYPE, _UNIGRAM)
    if algorithm not in (_UNIGRAM, _BPE) or trainer.get(_SPACE_AS_SUFFIX) or not normalizer.get(_MARK_SPACES, 1):
        raise UnsupportedError(
            f"{origin} is not a BPE or unigram sentencepiece model that marks the space before each word. "
            "Give the model's tokenizer.json with --tokenizer PATH."
        )
    whole = [text for text, _, kind in pieces if kind == _USER_DEFINED]
    model = _bpe(pieces, bool(whole)) if algorithm == _BPE else _unigram(pieces)
    spec = build.sentencepiece(
        {"byte_fallback": bool(trainer.get(_BYTE_FALLBACK))} | model,
        [text for text, _, kind in pieces if kind in (_UNKNOWN, _CONTROL)],
        cleaning=list(_cleaning(normalizer)),
        leading_space=bool(normalizer.get(_LEADING_SPACE, 1)),
    )
    if whole:  # As added tokens they would cut the text, and each part would get a leading space.
        escaped = (re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", text) for text in sorted(whole, key=len, reverse=True))
        spec["pre_tokenizer"] = build.isolate("|".join(escaped))
    if (bos := trainer.get(_BOS_ID, 1)) < len(pieces):  # -1, for none, is stored as a huge number.
        spec["post_processor"] = build.prepending(pieces[bos][0], bos)
    return spec


def _bpe(pieces: list[tuple[str, float, int]], whole_words: bool) -> build.Step:
    vocab = {text: id for id, (text, _, _) in enumerate(pieces)}
    merges = build.merges_by_priority({text: -score for text, score, kind in pieces if kind == _NORMAL})
    unk = next((text for text, _, kind in pieces if kind == _UNKNOWN), None)
    return build.bpe(vocab, merges, unk_token=unk, fuse_unk=True, ignore_merges=whole_words)


def _unigram(pieces: list[tuple[str, float, int]]) -> build.Step:
    unk = next((id for id, (_, _, kind) in enumerate(pieces) if kind == _UNKNOWN), None)
    return {"type": "Unigram", "unk_id": unk, "vocab": [[text, score] for text, score, _ in pieces]}


def _cleaning(normalizer: dict[int, Any]) -> Iterator[build.Step]:
    if characters := normalizer.get(_CHARACTER_MAP):
        yield {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(characters).decode()}
    if normalizer.get(_SQUEEZE_SPACES, 1):
        yield build.replace(" {2,}", " ", "Regex")
        yield build.replace(r"\A | \z", "", "Regex")


def _piece(data: bytes) -> tuple[str, float, int]:
    fields = dict(_fields(data))
    return fields[_TEXT].decode(), struct.unpack("<f", fields.get(_SCORE, bytes(4)))[0], fields.get(_TYPE, _NORMAL)


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number with its value: an integer, or bytes."""
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        if key & 7 == 0:
            value, at = _varint(data, at)
            yield key >> 3, value
            continue
        size, at = _varint(data, at) if key & 7 == 2 else ({1: 8, 5: 4}[key & 7], at)
        if at + size > len(data):
            raise ValueError("cut off")
        yield key >> 3, data[at : at + size]
        at += size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    if data[at] < 128:
        return data[at], at + 1
    value = 0
    for n in range(10):
        value |= (data[at + n] & 127) << 7 * n
        if data[at + n] < 128:
            return value, at + n + 1
    raise ValueError("too long")
