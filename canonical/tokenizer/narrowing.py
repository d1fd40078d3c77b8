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
    symbols = added | {token: id for token, id in vocab.items() if token in added or _is_symbol(token, model)}
    unmerged = "".join(spell(spec | {"model": model | {"vocab": symbols, "merges": []}}))
    reachable = symbols | {token: id for token, id in vocab.items() if token in unmerged}

    def matters(left: str, right: str) -> bool:
        """A merge of unknown tokens stays too, so that the library refuses it as it would in the whole."""
        return not (left in vocab and right in vocab and left + right in vocab) or left + right in reachable

    merges = [pair for pair in merge_pairs(spec, origin) if matters(*pair)]
    kept = reachable | {token: vocab[token] for pair in merges for token in pair if token in vocab}
    if model.get("ignore_merges"):  # A word is then taken whole, even one with a letter that is no token alone.
        kept |= {token: id for token, id in vocab.items() if not all(map(symbols.__contains__, token))}
    return spec | {"model": model | {"vocab": kept, "merges": merges}}


def _is_symbol(token: str, model: Spec) -> bool:
    return len(token) == 1 or token == model.get("unk_token") or _BYTE_TOKEN.fullmatch(token) is not None
