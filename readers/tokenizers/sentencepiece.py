"""A sentencepiece model as a tokenizer.json."""

from __future__ import annotations

import base64
from collections.abc import Iterator

from ...canonical.tokenizer import Settings, Spec, build
from ...canonical.tokenizer.sentencepiece_style import splitting_off
from ...runtime_formats.sentencepiece import Kind, SentencePieceModel


def convert(model: SentencePieceModel, settings: Settings) -> Spec:
    whole = [text for text, _, kind in model.pieces if kind == Kind.USER_DEFINED]
    spec = build.sentencepiece(
        _unigram(model) if model.unigram else _bpe(model, ignore_merges=bool(whole)),
        [text for text, _, kind in model.pieces if kind in (Kind.UNKNOWN, Kind.CONTROL)],
        cleaning=list(_cleaning(model)),
        leading_space=model.leading_space if settings.leading_space is None else settings.leading_space,
        legacy=settings.legacy is not False,
    )
    if whole:  # As added tokens they would cut the text, and each part would get a leading space.
        splitter, marker = splitting_off(whole), spec["pre_tokenizer"]
        spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [marker, splitter]} if marker else splitter
    if model.bos_id is not None:
        spec["post_processor"] = build.prepending(model.pieces[model.bos_id].text, model.bos_id)
    return spec


def _bpe(model: SentencePieceModel, ignore_merges: bool) -> build.Step:
    return build.bpe(
        {piece.text: id for id, piece in enumerate(model.pieces)},
        build.merges_by_priority({text: -score for text, score, kind in model.pieces if kind == Kind.NORMAL}),
        unk_token=next((piece.text for piece in model.pieces if piece.kind == Kind.UNKNOWN), None),
        fuse_unk=True,
        byte_fallback=model.byte_fallback,
        ignore_merges=ignore_merges,
    )


def _unigram(model: SentencePieceModel) -> build.Step:
    return {
        "type": "Unigram",
        "unk_id": next((id for id, piece in enumerate(model.pieces) if piece.kind == Kind.UNKNOWN), None),
        "byte_fallback": model.byte_fallback,
        "vocab": [[text, score] for text, score, _ in model.pieces],
    }


def _cleaning(model: SentencePieceModel) -> Iterator[build.Step]:
    if model.character_map:
        yield {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(model.character_map).decode()}
    if model.squeeze_spaces:
        yield build.replace(" {2,}", " ", "Regex")
        yield build.replace(r"\A | \z", "", "Regex")
