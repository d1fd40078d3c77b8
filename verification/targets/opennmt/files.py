"""The files beside a checkpoint, as onmt_translate and onmt_train read them. Other tools write none."""

from __future__ import annotations

from collections.abc import Iterator

from ....canonical.model import Model
from ....common.fields import list_of, text
from ....readers.opennmt.files import read_saved
from ....readers.opennmt.tokenizer import subword_model
from ....runtime_formats.checks import AGAIN
from ....runtime_formats.text import read_text, read_yaml
from ....storage.location import Location
from ...export import Export
from ...report import first_difference

_TRANSFORMS = {"bpe": "onmt_tokenize", "sentencepiece": "sentencepiece"}
"""The transform that runs each kind of subword model."""


def _beside(checkpoint: Location, ending: str) -> Location:
    return checkpoint.parent / f"{checkpoint.name.removesuffix('.pt')}{ending}"


def vocabulary_file_faults(export: Export, source: Model | None) -> Iterator[str]:
    file = _beside(export.location, ".vocab.txt")
    if file.is_file():
        lines = read_text(file).removesuffix("\n").split("\n")
        tokens = [token.replace("\n", "｟newline｠") for token in read_saved(export.location).vocabulary.tokens]
        if fault := first_difference(lines, tokens, "the checkpoint's"):
            yield f"{file}: token {fault} {AGAIN}"


def inference_config_faults(export: Export, source: Model | None) -> Iterator[str]:
    checkpoint, file = export.location, _beside(export.location, ".yaml")
    if not file.is_file():
        return
    options = read_yaml(file, AGAIN)

    def named(key: str) -> list[str]:
        return [path.removeprefix("./") for path in options.get(key, list_of(text), ())]

    if named("model") != [checkpoint.name]:
        yield f"{file}: model must be ./{checkpoint.name}, not {options.raw('model')}. {AGAIN}"
    present = {kind: model for kind in _TRANSFORMS if (model := subword_model(checkpoint, kind))}
    for key in ("src_subword_model", "tgt_subword_model"):
        if named(key) != [model.name for model in present.values()]:
            found = ", ".join(model.name for model in present.values()) or "none"
            yield f"{file}: {key} is {options.raw(key)}, but the subword model beside it is {found}. {AGAIN}"
    for kind in present:
        if _TRANSFORMS[kind] not in named("transforms"):
            yield f"{file}: transforms lacks {_TRANSFORMS[kind]}, so text would not be tokenised. {AGAIN}"
