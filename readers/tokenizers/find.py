"""Choosing the tokenizer of a folder by the names of its files."""

from __future__ import annotations

import re
from collections.abc import Callable

from ...canonical.tokenizer import Spec, Tokenizer, kimi
from ...canonical.tokenizer.respelling import with_stated_tokens
from ...common.errors import InputError
from ...runtime_formats.text import read_json
from ...storage.location import Location
from . import ranks, tokenizer_json, vocab_merges
from .sidecars import Sidecars

_MODEL_FILE = re.compile(r".*\.(model(\.v\d\w*)?|spm|tiktoken)")
_USUAL_MODEL_FILE = re.compile(r"(tokenizer|spiece)\.model(\.v\d\w*)?")


def find_tokenizer(location: Location) -> Tokenizer | None:
    """The tokenizer in a folder, or that of a tokenizer file. No file is read until the tokenizer is used."""
    if not location.is_dir():
        return _of_file(location) if location.is_file() else None
    names = location.names()
    candidates = ["tokenizer.json", "tekken.json", *filter(_USUAL_MODEL_FILE.fullmatch, names)]
    candidates += [vocab for vocab, merges in vocab_merges.PAIRS if merges in names]
    if kimi.FILE in names and ranks.is_kimis(Sidecars(location)):
        candidates.append(kimi.FILE)
    return next((_of_file(location / name) for name in candidates if name in names), None)


def _of_file(file: Location) -> Tokenizer | None:
    sidecars = Sidecars(file.parent)
    for vocab, merges in vocab_merges.PAIRS:
        if file.name in (vocab, merges):
            return vocab_merges.read(file.parent / vocab, file.parent / merges, sidecars)
    if file.name == kimi.FILE and ranks.is_kimis(sidecars):
        return _converted(kimi.FILE, file, lambda: ranks.of_kimi(file.read_bytes(), file), sidecars)
    if _MODEL_FILE.fullmatch(file.name):
        return _model_file(file, sidecars)
    if file.name.endswith(".json") and "tekken" in file.name:
        return _converted("tekken", file, lambda: ranks.tekken(read_json(file), str(file)), sidecars)
    if file.name.endswith(".json"):
        return _json_file(file, sidecars)
    return None


def _json_file(file: Location, sidecars: Sidecars) -> Tokenizer:
    def originals() -> dict[str, bytes]:
        return tokenizer_json.original(file) | sidecars.files() | _sentencepiece_copy(file.parent / "tokenizer.model")

    return Tokenizer("tokenizer.json", str(file), lambda: tokenizer_json.load(file), sidecars.settings, originals)


def _model_file(file: Location, sidecars: Sidecars) -> Tokenizer:
    """Sentencepiece and tiktoken files both go by the name tokenizer.model."""
    from ...runtime_formats.sentencepiece import is_sentencepiece, parse_sentencepiece
    from . import sentencepiece

    def kind() -> str:
        return "sentencepiece" if is_sentencepiece(file.read_bytes()) else "tiktoken"

    def load() -> Spec:
        data = file.read_bytes()
        if is_sentencepiece(data):
            return sentencepiece.convert(parse_sentencepiece(data, str(file)), sidecars.settings())
        return ranks.llama3(data, file)

    return _converted(kind, file, load, sidecars)


def _converted(
    kind: str | Callable[[], str], file: Location, load: Callable[[], Spec], sidecars: Sidecars
) -> Tokenizer:
    def load_as_stated() -> Spec:
        return with_stated_tokens(load(), sidecars.settings().added)

    def originals() -> dict[str, bytes]:
        return sidecars.files() | _sentencepiece_copy(file)

    return Tokenizer(kind, str(file), load_as_stated, sidecars.settings, originals)


def _sentencepiece_copy(file: Location) -> dict[str, bytes]:
    """Some consumers want the sentencepiece file itself. The tokenizer is whole without it, so a bad one is left."""
    if not file.is_file():
        return {}
    from ...runtime_formats.sentencepiece import is_sentencepiece

    try:
        data = file.read_bytes()
    except InputError:
        return {}
    return {"tokenizer.model": data} if is_sentencepiece(data) else {}
