"""A sentencepiece model file for a source that has only a tokenizer.json of that style."""

from __future__ import annotations

from ...canonical.tokenizer import Spec, Tokenizer
from ...canonical.tokenizer.sentencepiece_style import leading_space, scores_of_merges
from ...canonical.tokenizer.spec import merge_pairs
from ...canonical.tokenizer.spelling import SPACE
from ...runtime_formats.sentencepiece import Kind, Piece, SentencePieceModel


def sentencepiece_model(tokenizer: Tokenizer, spec: Spec) -> bytes:
    """Only spellings leave it, so its ids need not be the model's."""
    unigram = isinstance(spec["model"]["vocab"], list)
    scores = (
        dict(map(tuple, spec["model"]["vocab"])) if unigram else scores_of_merges(merge_pairs(spec, tokenizer.origin))
    )
    tokens = {
        token.spelling: (id, token.kind) for id, token in enumerate(tokenizer.tokens()) if token and token.spelling
    }
    byte_fallback = sum(kind == "byte" for _, kind in tokens.values()) == 256
    unknown = tokenizer.spellings[tokenizer.unk_id] if tokenizer.unk_id is not None else None
    pieces = [Piece(unknown or "<unk>", 0.0, Kind.UNKNOWN)]
    for text, (id, kind) in tokens.items():
        if text == pieces[0].text or "\0" in text:
            continue
        if kind == "byte" and byte_fallback:
            pieces.append(Piece(text, 0.0, Kind.BYTE))
        elif kind in ("added", "special"):
            is_control = id in (tokenizer.bos_id, tokenizer.eos_id)
            pieces.append(Piece(text.replace(" ", SPACE), 0.0, Kind.CONTROL if is_control else Kind.USER_DEFINED))
        else:
            pieces.append(
                Piece(text, scores.get(text, 0.0), Kind.NORMAL if text in scores or len(text) == 1 else Kind.UNUSED)
            )
    unique = list({piece.text: piece for piece in pieces}.values())
    return SentencePieceModel(unique, unigram, byte_fallback, leading_space=leading_space(spec)).to_bytes()
