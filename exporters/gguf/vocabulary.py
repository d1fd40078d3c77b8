"""The tokenizer's keys: its tokens, and how llama.cpp gets from a text to them."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from ...canonical.tokenizer import Tokenizer
from ...canonical.tokenizer.sentencepiece_style import joining_caveat, leading_space, pieces_split_off, scores_of_merges
from ...canonical.tokenizer.spec import steps
from ...canonical.tokenizer.spelling import SPACE
from ...common.errors import UnsupportedError, listing
from ...runtime_formats.sentencepiece import Kind
from ...tensors.dtypes import Array
from .splitting import splitter_of, unknown_to_llama_cpp
from .statement import Statement

_NEVER_MERGED = -1e9
_PHI3_UNSTRIPPED = {"<unk>", "<s>", "<|endoftext|>"}


def state_vocabulary(tokenizer: Tokenizer, rows: int, statement: Statement) -> None:
    """llama.cpp wants one token for each row of the embedding."""
    model = tokenizer.pipeline["model"]
    if model.get("type", "BPE") != "BPE":
        raise unknown_to_llama_cpp(tokenizer.origin, f"is a {model['type']} model")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise unknown_to_llama_cpp(tokenizer.origin, f"has a {option}")
    tokens = [*tokenizer.spellings, *[None] * (rows - tokenizer.size)][:rows]
    types = np.array([Kind.UNUSED if token is None else Kind.NORMAL for token in tokens], np.int32)
    types[[id for id in tokenizer.added_ids if id < rows]] = Kind.USER_DEFINED
    types[[id for id in tokenizer.special_ids if id < rows]] = Kind.CONTROL
    texts = [f"[PAD{id}]" if token is None else token for id, token in enumerate(tokens)]
    statement.keys |= {"tokenizer.ggml.tokens": texts, "tokenizer.ggml.token_type": types}
    if tokenizer.spelling == "byte-level":
        _state_byte_level(tokenizer, statement)
    else:
        _state_sentencepiece(tokenizer, texts, types, statement)
    if len(set(texts)) < rows:
        repeated = listing(repr(text) for text, count in Counter(texts).items() if count > 1)
        raise UnsupportedError(f"{tokenizer.origin} has several ids for {repeated}, and llama.cpp takes only one.")
    _state_stripping(tokenizer, statement)


def _state_byte_level(tokenizer: Tokenizer, statement: Statement) -> None:
    pipeline, keys = tokenizer.pipeline, statement.keys
    splitter = splitter_of(pipeline, tokenizer.origin)
    merges = tokenizer.merge_lines()
    if splitter.joins and re.search(splitter.joins[0], merges):
        raise unknown_to_llama_cpp(tokenizer.origin, splitter.joins[1])
    keys["tokenizer.ggml.model"], keys["tokenizer.ggml.pre"] = "gpt2", splitter.name
    keys["tokenizer.ggml.merges"] = merges.split("\n") if merges else []
    keys["tokenizer.ggml.clean_spaces"] = keys["tokenizer.ggml.normalizer.nfc"] = False
    for step in steps(pipeline.get("normalizer")):
        if step.get("type") != "NFC":
            raise unknown_to_llama_cpp(tokenizer.origin, f"normalises text by {step.get('type')}")
        keys["tokenizer.ggml.normalizer.nfc"] = True
        statement.warn(
            "nfc-needs-recent-build",
            "The tokenizer normalises text to NFC. The file asks for that, but llama.cpp does not yet do it for "
            "BPE, and so gives other ids for text that is not in that form.",
        )
    if not splitter.is_exact:
        but = "" if splitter.cuts_before_numbers else ", but for several spaces before a number"
        statement.warn(
            "splitting-approximated",
            f"llama.cpp's {splitter.name} splitting is exact for ASCII{but}. Elsewhere it can give other ids, "
            "around combining marks and where the case of letters changes within a word.",
        )
    if splitter.ignore_merges != bool(pipeline["model"].get("ignore_merges")):
        statement.warn(
            "whole-words-differ",
            f"llama.cpp's {splitter.name} splitting and this tokenizer differ in ignore_merges, so they give other "
            "ids for a word that is a token which its merges do not lead to.",
        )


def _state_sentencepiece(tokenizer: Tokenizer, texts: list[str], types: Array, statement: Statement) -> None:
    """llama.cpp joins the neighbours whose token has the best score, so the scores follow the order of the merges."""
    pipeline, origin = tokenizer.pipeline, tokenizer.origin
    whole = _whole_pieces(tokenizer)
    for finding in _foreign_steps(tokenizer, whole):
        raise unknown_to_llama_cpp(origin, finding)
    scores, joins_more = scores_of_merges(tokenizer.each_merge())
    if joins_more:
        statement.caveats.append(joining_caveat("llama.cpp"))
    for id, token in enumerate(itertools.islice(tokenizer.each_token(), len(texts))):
        if token and token.kind == "byte":
            types[id] = Kind.BYTE
        elif types[id] == Kind.NORMAL and texts[id] in whole and len(texts[id]) > 1:
            types[id], texts[id] = Kind.USER_DEFINED, texts[id].replace(SPACE, " ")
        elif token and token.kind == "added" and SPACE in token.spelling:  # llama.cpp prints such a token as it stands.
            types[id], texts[id] = (
                (Kind.NORMAL, texts[id]) if texts[id] in scores else (Kind.USER_DEFINED, token.data.decode())
            )
    if not pipeline["model"].get("byte_fallback") or np.count_nonzero(types == Kind.BYTE) < 256:
        raise unknown_to_llama_cpp(origin, "is sentencepiece without a token for each byte")
    if tokenizer.unk_id is not None and tokenizer.unk_id < len(texts):
        types[tokenizer.unk_id] = Kind.UNKNOWN
    keys, has_space = statement.keys, leading_space(pipeline)
    keys["tokenizer.ggml.model"], keys["tokenizer.ggml.pre"] = "llama", "default"
    keys["tokenizer.ggml.scores"] = np.array([scores.get(text, _NEVER_MERGED) for text in texts], np.float32)
    keys["tokenizer.ggml.add_space_prefix"] = has_space
    markers = [step for step in steps(pipeline.get("pre_tokenizer")) if step["type"] == "Metaspace"]
    if markers and has_space:
        keys["tokenizer.ggml.metaspace.prepend_scheme"] = str(markers[-1].get("prepend_scheme", "always"))
    if has_space and (markers or any(len(piece) > 1 for piece in whole)):
        statement.warn(
            "leading-space-differs",
            "llama.cpp puts a space before each text and after each special or user-defined token, even where "
            "this tokenizer does not. The ids there differ by that space.",
        )


def _whole_pieces(tokenizer: Tokenizer) -> set[str]:
    """A sentencepiece model's user-defined pieces. One of a single character stays whole without help."""
    pipeline = tokenizer.pipeline
    pieces = {piece for step in steps(pipeline.get("pre_tokenizer")) for piece in pieces_split_off(step)}
    return pieces if pipeline["model"].get("ignore_merges") and pieces.issubset(tokenizer.spellings) else set()


def _foreign_steps(tokenizer: Tokenizer, whole: set[str]) -> Iterator[str]:
    """llama.cpp only marks spaces, and may put one first."""
    for stage in ("normalizer", "pre_tokenizer"):
        for step in steps(tokenizer.pipeline.get(stage)):
            match step:
                case {"type": "Prepend", "prepend": "▁"} | {
                    "type": "Replace",
                    "pattern": {"String": " "},
                    "content": "▁",
                }:
                    pass
                case {"type": "Split", "pattern": {"String": " "}} if tokenizer.pipeline.get("normalizer"):
                    pass  # No space is left by then.
                case {"type": "Split"} if whole and pieces_split_off(step):
                    pass
                case {"type": "Metaspace", "replacement": "▁"}:
                    if step.get("split", True) and any(SPACE in text[1:] for text in tokenizer.spellings if text):
                        yield "splits text at each space"
                case _:
                    yield f"has a {step.get('type')} step in its {stage}"


def _state_stripping(tokenizer: Tokenizer, statement: Statement) -> None:
    """llama.cpp drops the whitespace after added tokens only for a model that is named like Phi-3."""
    added = tokenizer.pipeline.get("added_tokens") or ()
    unusual = {token["content"] for token in added if any(map(token.get, ("lstrip", "rstrip", "single_word")))}
    stripping = {token["content"] for token in added if token.get("rstrip")}
    others = {token["content"] for token in added} - stripping
    if "</s>" in stripping and others == _PHI3_UNSTRIPPED and unusual == stripping:
        statement.keys["general.name"] = "Phi-3"
    elif unusual:
        statement.warn(
            "token-stripping-lost",
            f"llama.cpp has no lstrip, rstrip or single_word, so it gives other ids around {listing(sorted(unusual))}.",
        )
