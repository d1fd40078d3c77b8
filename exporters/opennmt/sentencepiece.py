"""A sentencepiece model file for a source that has only a tokenizer.json of that style."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ...canonical.tokenizer import Token, Tokenizer
from ...canonical.tokenizer.sentencepiece_style import joining_caveat, leading_space, scores_of_merges
from ...canonical.tokenizer.spelling import SPACE
from ...common.coded import Coded
from ...runtime_formats.sentencepiece import Kind, Piece, SentencePieceModel


def sentencepiece_model(tokenizer: Tokenizer) -> tuple[bytes, list[Coded]]:
    """The file, and its caveats. Only spellings leave it, so its ids need not be the model's."""
    listed = _listed_scores(tokenizer)
    scores, joins_more = scores_of_merges(tokenizer.each_merge()) if listed is None else (listed, False)
    byte_fallback = any(token.kind == "byte" for _, token in _tokens(tokenizer))
    unknown = (tokenizer.spellings[tokenizer.unk_id] if tokenizer.unk_id is not None else None) or "<unk>"
    pieces = {unknown: Piece(unknown, 0.0, Kind.UNKNOWN)}
    for id, token in _tokens(tokenizer):
        if token.spelling != unknown and "\0" not in token.spelling:
            piece = _piece(token, scores, is_control=id in (tokenizer.bos_id, tokenizer.eos_id))
            pieces[piece.text] = piece
    if byte_fallback:  # sentencepiece wants all 256. Gemma has a tab of its own in place of that byte.
        pieces |= {text: Piece(text, 0.0, Kind.BYTE) for text in map("<0x{:02X}>".format, range(256))}
    has_space = leading_space(tokenizer.pipeline)
    model = SentencePieceModel(list(pieces.values()), listed is not None, byte_fallback, has_space)
    return model.to_bytes(), [joining_caveat("OpenNMT-py")] if joins_more else []


def _listed_scores(tokenizer: Tokenizer) -> dict[str, float] | None:
    """Those of a unigram model. None for BPE."""
    vocab = tokenizer.lazy_spec()["model"]["vocab"]
    return dict(map(tuple, vocab)) if isinstance(vocab, list) else None


def _tokens(tokenizer: Tokenizer) -> Iterator[tuple[int, Token]]:
    return ((id, token) for id, token in enumerate(tokenizer.each_token()) if token and token.spelling)


def _piece(token: Token, scores: Mapping[str, float], is_control: bool) -> Piece:
    text = token.spelling
    if token.kind == "byte":
        return Piece(text, 0.0, Kind.BYTE)
    if token.kind in ("added", "special"):
        return Piece(text.replace(" ", SPACE), 0.0, Kind.CONTROL if is_control else Kind.USER_DEFINED)
    return Piece(text, scores.get(text, 0.0), Kind.NORMAL if text in scores or len(text) == 1 else Kind.UNUSED)
