"""Building a tokenizer.json from parts, in the format that every release of `tokenizers` reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .spec import Spec
from .spelling import SPACE, WORD_END

Step = dict[str, Any]
Merges = Iterable[str | Sequence[str]]


def added_token(id: int, content: str, special: bool = True) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": id, "content": content, **flags, "special": special}


def bpe(vocab: Mapping[str, int], merges: Merges, **options: Any) -> Step:
    return {"type": "BPE", **options, "vocab": vocab, "merges": merges}


def merges_by_priority(priority: Mapping[str, float]) -> Iterator[str | Sequence[str]]:
    """Merges for a vocabulary that has none and instead joins whichever neighbours give the token of lowest number.

    Among equals such a tokenizer takes the leftmost pair. In a run of one character that pair has the longest left
    side, so longer left sides go first.
    """
    splits = [
        (rank, -cut, token)
        for token, rank in priority.items()
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in priority and token[cut:] in priority
    ]
    splits.sort()
    as_text = not any(" " in token for token in priority)  # Half the memory of pairs.
    for _, cut, token in splits:
        yield f"{token[:-cut]} {token[-cut:]}" if as_text else [token[:-cut], token[-cut:]]


def byte_level(
    model: Step, special: Iterable[str] = (), *, pattern: str | None = None, leading_space: bool = False
) -> Spec:
    """Without a `pattern`, text is split as GPT-2 does it."""
    last = to_bytes(leading_space, split=not pattern)
    splitter = {"type": "Sequence", "pretokenizers": [isolate(pattern), last]} if pattern else last
    return _assemble(model, special, None, splitter, last)


def sentencepiece(
    model: Step,
    special: Iterable[str] = (),
    *,
    cleaning: Sequence[Step] = (),
    leading_space: bool = True,
    legacy: bool = True,
) -> Spec:
    """`cleaning` runs on the text before its spaces are marked. If `legacy`, a space follows special tokens too."""
    prepend = [{"type": "Prepend", "prepend": SPACE}] if leading_space and legacy else []
    only_first = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "first", "split": False}
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if leading_space else []
    normalizers = [*cleaning, *prepend, replace(" ", SPACE)]
    decoders = [replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]
    return _assemble(
        model,
        special,
        {"type": "Sequence", "normalizers": normalizers},
        only_first if leading_space and not legacy else None,
        {"type": "Sequence", "decoders": decoders},
    )


def word_suffix(vocab: Mapping[str, int], merges: Merges) -> Spec:
    """GPT-1's, with BERT's rules in place of ftfy and spaCy, as in transformers."""
    model = bpe(vocab, merges, unk_token="<unk>", end_of_word_suffix=WORD_END)
    cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
    return _assemble(
        model,
        ["<unk>"] if "<unk>" in vocab else [],
        {"type": "BertNormalizer", **cleaning},
        {"type": "BertPreTokenizer"},
        {"type": "BPEDecoder", "suffix": WORD_END},
    )


def to_bytes(leading_space: bool, split: bool) -> Step:
    """Spells text in the byte alphabet, after splitting it by GPT-2's pattern if `split`."""
    return {"type": "ByteLevel", "add_prefix_space": leading_space, "trim_offsets": False, "use_regex": split}


def isolate(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def replace(old: str, new: str, kind: str = "String") -> Step:
    return {"type": "Replace", "pattern": {kind: old}, "content": new}


def prepending(token: str, id: int) -> Step:
    """A post-processor that puts `token` before every text."""
    return enclosing({token: id}, {})


def enclosing(before: Mapping[str, int], after: Mapping[str, int]) -> Step:
    """A post-processor that puts these tokens, each with its id, around every text."""

    def part(name: str, type_id: int) -> list[Step]:
        def marks(tokens: Iterable[str]) -> list[Step]:
            return [{"SpecialToken": {"id": token, "type_id": type_id}} for token in tokens]

        return [*marks(before), {"Sequence": {"id": name, "type_id": type_id}}, *marks(after)]

    tokens = {**before, **after}
    return {
        "type": "TemplateProcessing",
        "single": part("A", 0),
        "pair": part("A", 0) + part("B", 1),
        "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]} for token, id in tokens.items()},
    }


def _assemble(
    model: Step, special: Iterable[str], normalizer: Step | None, splitter: Step | None, decoder: Step
) -> Spec:
    vocab = model["vocab"]
    ids = vocab if isinstance(vocab, Mapping) else {piece: id for id, (piece, _) in enumerate(vocab)}
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [added_token(ids[token], token) for token in sorted(set(special), key=ids.__getitem__)],
        "normalizer": normalizer,
        "pre_tokenizer": splitter,
        "post_processor": None,
        "decoder": decoder,
        "model": model,
    }
