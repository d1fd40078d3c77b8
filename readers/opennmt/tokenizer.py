"""A tokenizer from a checkpoint's vocabulary and the subword model beside it, which may number its tokens otherwise."""

from __future__ import annotations

import functools
import re
from dataclasses import replace

from ...canonical.tokenizer import Settings, Spec, Tokenizer, build
from ...common.errors import InputError
from ...runtime_formats.text import read_text
from ...storage.location import Location
from ..tokenizers import find_tokenizer
from .files import Vocabulary

_SPECIAL = re.compile(r"<(blank|unk|s|/s|\|.+\|)>")


def subword_model(file: Location, kind: str) -> Location | None:
    """`kind` is "bpe" or "sentencepiece"."""
    found = file.parent / f"{file.name.removesuffix('.pt')}.{kind}.model"
    return found if found.is_file() else None


def read_merges(file: Location) -> list[str]:
    """Each as "left right". The first line holds settings."""
    return re.split(r"\r?\n", read_text(file).rstrip("\r\n"))[1:]


def tokenizer_beside(file: Location, vocabulary: Vocabulary) -> Tokenizer | None:
    if model := subword_model(file, "bpe"):
        load = functools.partial(_byte_level, model, vocabulary)
    elif model := subword_model(file, "sentencepiece"):
        vocabulary = _with_all_byte_tokens(vocabulary)
        load = functools.partial(_sentencepiece, model, vocabulary)
    else:
        return None
    roles = {"bos": vocabulary.start or "<s>", "eos": "</s>", "unk": "<unk>", "pad": "<blank>"}
    roles = {role: token for role, token in roles.items() if token in vocabulary.tokens}
    return Tokenizer("OpenNMT-py vocabulary", str(model), load, lambda: Settings(roles, bool(vocabulary.start)))


def _with_all_byte_tokens(vocabulary: Vocabulary) -> Vocabulary:
    """A byte that UTF-8 never uses may have given its id to a special token. tokenizers 1.x needs all 256."""
    tokens, last_kept = list(vocabulary.tokens), vocabulary.id_of("<0xBF>")
    if last_kept is None:
        return vocabulary
    for id, byte in zip(range(last_kept + 1, len(tokens)), range(0xC0, 0x100), strict=False):
        spelling = f"<0x{byte:02X}>"
        if tokens[id] in ("<blank>", "</s>") and spelling not in tokens:
            tokens[id] = spelling
    return replace(vocabulary, tokens=tuple(tokens))


def _byte_level(file: Location, vocabulary: Vocabulary) -> Spec:
    return _renumbered(build.byte_level(build.bpe({}, read_merges(file))), vocabulary)


def _sentencepiece(file: Location, vocabulary: Vocabulary) -> Spec:
    original = find_tokenizer(file)
    if original is None:
        raise InputError(f"{file} is no sentencepiece model. Give the model's own tokenizer with --tokenizer PATH.")
    return _renumbered(original.lazy_spec() | {"post_processor": None}, vocabulary)


def _renumbered(spec: Spec, vocabulary: Vocabulary) -> Spec:
    model, ids = spec["model"], {token: id for id, token in enumerate(vocabulary.tokens)}
    if "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = (pair for pair in pairs if all(token in ids for token in (*pair, "".join(pair))))
        model["vocab"] = ids
    else:
        scores = dict(model["vocab"])
        least = min(scores.values())
        model["vocab"], model["unk_id"] = [[token, scores.get(token, least)] for token in ids], ids.get("<unk>")
    special = (token for token in ids if _SPECIAL.fullmatch(token) or token == vocabulary.start)
    return spec | {"added_tokens": [build.added_token(ids[token], token) for token in special]}
