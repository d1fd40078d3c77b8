"""A BPE tokenizer cut down to what can take part in a few texts. Whole, Gemma's takes 370 MB in `tokenizers`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from .spec import Spec, merge_pairs

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


def can_be_narrowed(model: Spec) -> bool:
    """Whether a merged token is spelled as its symbols are, end to end."""
    has_marks = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    return model.get("type") == "BPE" and not has_marks


def narrowed(spec: Spec, origin: str, spell: Callable[[Spec], Iterable[str]]) -> Spec:
    """`spell` gives the spellings of the texts' tokens under a tokenizer. The result gives them the same ids."""
    model, vocab = spec["model"], spec["model"]["vocab"]
    added = {token["content"]: token["id"] for token in spec.get("added_tokens") or ()}
    named = (*added, model.get("unk_token"))
    symbols = added | {token: vocab[token] for token in (*filter(_is_symbol, vocab), *named) if token in vocab}
    unmerged = "".join(spell(spec | {"model": model | {"vocab": symbols, "merges": []}}))
    starts = {unmerged[at : at + length] for length in (1, 2, 3) for at in range(len(unmerged))}
    reachable = symbols | {token: id for token, id in vocab.items() if token[:3] in starts and token in unmerged}
    merges = [  # A merge of unknown tokens stays too, so that the library refuses it as it would in the whole.
        (left, right)
        for left, right in merge_pairs(spec, origin)
        if (merged := left + right) in reachable or not (left in vocab and right in vocab and merged in vocab)
    ]
    kept = reachable | {token: vocab[token] for pair in merges for token in pair if token in vocab}
    strange = set("".join(vocab)).difference(symbols) if model.get("ignore_merges") else None
    if strange:  # A word is then taken whole, even one with a letter that is no token alone.
        kept |= {token: id for token, id in vocab.items() if not strange.isdisjoint(token)}
    return spec | {"model": model | {"vocab": kept, "merges": merges}}


def _is_symbol(token: str) -> bool:
    return len(token) == 1 or (len(token) == 6 and _BYTE_TOKEN.fullmatch(token) is not None)
