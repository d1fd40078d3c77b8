"""Reading a parsed tokenizer.json, in the format that transformers uses."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ...common import limits
from ...common.errors import UnsupportedError
from .spelling import WORD_END, Spelling

Spec = dict[str, Any]
"""A parsed tokenizer.json. Until `Tokenizer.spec` hands it out, its merges may be a lazy iterable."""

_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_SEQUENCES = ("normalizers", "pretokenizers", "processors", "decoders")


@dataclass(frozen=True)
class Outline:
    """What is worth keeping of a tokenizer.json: all but its merges."""

    spellings: list[str | None]
    added: dict[int, bool]
    """For the id of each added token, whether it is special."""
    pipeline: Spec
    spelling: Spelling | None
    first_id: int | None
    """The token that the post-processor puts before every text."""
    last_ids: tuple[int, ...]
    """Those that it puts after."""


def steps(stage: Any) -> Iterator[dict[str, Any]]:
    """The steps of a normalizer, pre-tokenizer, post-processor or decoder, with sequences flattened."""
    if stage is None:
        return
    if stage.get("type") != "Sequence":
        yield stage
    for key in _SEQUENCES:
        for step in stage.get(key, ()):
            yield from steps(step)


def outline(spec: Spec, origin: str) -> Outline:
    model, spelling = spec["model"], _spelling(spec)
    added = spec.get("added_tokens") or ()
    return Outline(
        spellings=_spellings(model["vocab"], {token["id"]: token["content"] for token in added}, origin),
        added={token["id"]: bool(token.get("special")) for token in added},
        pipeline=spec | {"model": {key: value for key, value in model.items() if key not in ("vocab", "merges")}},
        spelling=spelling,
        first_id=_first_id(spec.get("post_processor")),
        last_ids=tuple(_last_ids(spec.get("post_processor"))),
    )


def _spellings(vocab: Any, added: dict[int, str], origin: str) -> list[str | None]:
    """By id. A unigram model lists its tokens with their scores, and the others map them to ids."""
    spellings: list[Any] = list(vocab) if isinstance(vocab, dict) else [piece for piece, _score in vocab]
    "".join([*spellings, *added.values()]).encode()  # Raises unless every token is proper text.
    placed = added
    if isinstance(vocab, dict) and any(map(operator.ne, vocab.values(), itertools.count())):
        spellings, placed = [], dict(zip(vocab.values(), vocab, strict=True)) | added
    if not all(type(id) is int and id >= 0 for id in placed) or not (spellings or placed):
        raise ValueError("it needs tokens, with ids that are whole numbers from 0")
    size = max(len(spellings), max(placed, default=0) + 1)
    limits.within(f"The number of token ids in {origin}", size, limits.VOCABULARY)
    spellings += [None] * (size - len(spellings))
    for id, text in placed.items():
        spellings[id] = text
    return spellings


def merge_lines(spec: Spec, origin: str) -> str:
    """Byte-level merges as in a merges.txt. No token of theirs holds a space or a line break."""
    merges = [merge if type(merge) is str else " ".join(merge) for merge in _merges(spec, origin)]
    text = "\n".join(merges)
    text.encode()  # Raises for a lone surrogate.
    if text.count(" ") != len(merges):
        raise ValueError("one of its merges is not two tokens")
    return text


def merge_pairs(spec: Spec, origin: str) -> Iterator[tuple[str, str]]:
    """They do not keep the rest of `spec` alive."""
    return map(_pair, _merges(spec, origin))


def _pair(merge: Any) -> tuple[str, str]:
    left, right = merge.split(" ") if type(merge) is str else merge
    return str(left), str(right)


def _merges(spec: Spec, origin: str) -> Iterable[Any]:
    """Older files write a merge as "a b", newer ones as ["a", "b"]."""
    if "merges" not in spec["model"]:
        raise UnsupportedError(f"{origin} is not a BPE tokenizer, and the target needs merges. Export to hf or trtllm.")
    merges: Iterable[Any] = spec["model"]["merges"]
    return merges


def _spelling(spec: Spec) -> Spelling | None:
    model = spec["model"]
    kinds = {step.get("type") for stage in _STAGES for step in steps(spec.get(stage))}
    if "ByteLevel" in kinds:
        return "byte-level"
    if model.get("end_of_word_suffix") == WORD_END:
        return "word-suffix"
    if model.get("byte_fallback") or kinds & {"ByteFallback", "Metaspace", "Prepend"}:
        return "sentencepiece"
    return None


def _first_id(post_processor: Any) -> int | None:
    for step in steps(post_processor):
        if step.get("type") == "TemplateProcessing" and step["single"]:
            first = step["single"][0].get("SpecialToken")
            return int(step["special_tokens"][first["id"]]["ids"][0]) if first else None
    return None


def _last_ids(post_processor: Any) -> Iterator[int]:
    for step in steps(post_processor):
        if step.get("type") == "TemplateProcessing":
            from_text = itertools.dropwhile(lambda part: "SpecialToken" in part, step["single"])
            for part in filter(None, (part.get("SpecialToken") for part in from_text)):
                yield from map(int, step["special_tokens"][part["id"]]["ids"])
        elif step.get("type") in ("BertProcessing", "RobertaProcessing"):
            yield int(step["sep"][1])
