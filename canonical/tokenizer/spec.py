"""Reading a parsed tokenizer.json, in the formats of tokenizers 0.x and 1.x."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .. import limits
from ..errors import InputError, UnsupportedError
from .spelling import WORD_END, Spelling

Spec = dict[str, Any]
"""A parsed tokenizer.json. Until `Tokenizer.spec` hands it out, its merges may be a lazy iterable."""

_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_SEQUENCES = ("normalizers", "pretokenizers", "processors", "decoders")


@dataclass(frozen=True)
class Outline:
    """All of a tokenizer.json but its merges, which take most of the memory."""

    spellings: list[str | None]
    added: dict[int, bool]
    """For the id of each added token, whether it is special."""
    spelling: Spelling | None
    first_id: int | None
    """The token that the post-processor puts before every text."""
    unk: str | int | None


def steps(stage: Any, depth: int = 0) -> Iterator[dict[str, Any]]:
    """The steps of a normalizer, pre-tokenizer, post-processor or decoder, with sequences flattened."""
    if depth > limits.JSON_DEPTH:
        raise ValueError(f"it nests deeper than the limit of {limits.JSON_DEPTH} levels")
    if stage is None:
        return
    if stage.get("type") != "Sequence":
        yield stage
    for key in _SEQUENCES:
        for step in stage.get(key, ()):
            yield from steps(step, depth + 1)


def outline(spec: Spec, origin: str) -> Outline:
    model = spec["model"]
    vocab = model["vocab"]
    ids = vocab if isinstance(vocab, dict) else {piece: id for id, (piece, _score) in enumerate(vocab)}
    added = spec.get("added_tokens") or ()
    by_id = dict(zip(ids.values(), ids, strict=True)) | {token["id"]: token["content"] for token in added}
    if set(map(type, by_id)) != {int} or min(by_id) < 0:
        raise ValueError("its tokens need ids that are whole numbers from 0")
    limits.within(f"The number of token ids in {origin}", max(by_id) + 1, limits.VOCABULARY)
    "".join(by_id.values()).encode()  # Raises unless every token is proper text.
    return Outline(
        spellings=list(map(by_id.get, range(max(by_id) + 1))),
        added={token["id"]: bool(token.get("special")) for token in added},
        spelling=_spelling(spec),
        first_id=_first_id(spec.get("post_processor")),
        unk=model.get("unk_token") or model.get("unk_id"),
    )


def merge_pairs(spec: Spec, origin: str) -> Iterator[tuple[str, str]]:
    """Older files write a merge as "a b", newer ones as ["a", "b"]."""
    if "merges" not in spec["model"]:
        raise UnsupportedError(f"{origin} is not a BPE tokenizer, and the target needs merges. Export to hf or trtllm.")
    for merge in spec["model"]["merges"]:
        pair = merge.split(" ") if type(merge) is str else merge
        if len(pair) != 2 or type(pair[0]) is not str or type(pair[1]) is not str:
            raise InputError(f"{origin} holds the merge {merge!r:.60}, which is not two tokens. Download it again.")
        yield pair[0], pair[1]


def _spelling(spec: Spec) -> Spelling | None:
    model = spec["model"]
    kinds = {step.get("type") for stage in _STAGES for step in steps(spec.get(stage))}
    if model.get("byte_level") or "ByteLevel" in kinds:
        return "byte-level"
    if model.get("end_of_word_suffix") == WORD_END:
        return "word-suffix"
    if model.get("byte_fallback") or kinds & {"ByteFallback", "Metaspace", "Prepend"}:
        return "sentencepiece"
    return None


def _first_id(post_processor: Any) -> int | None:
    for step in steps(post_processor):
        if step.get("type") == "TemplateProcessing" and step["single"]:
            first = step["single"][0]
            if "SpecialToken" in first:
                first = step["special_tokens"][first["SpecialToken"]["id"]]
            if first.get("ids"):
                return int(first["ids"][0])
    return None
