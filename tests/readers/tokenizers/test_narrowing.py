"""A tokenizer that is cut down to a few texts, against the whole one in the `tokenizers` library."""

import json

import pytest
import tokenizers

from support.vocabularies import LLAMA3_PATTERN, TEXTS, byte_level, write_json, write_sentencepiece
from weightcast import InputError
from weightcast.readers.tokenizers import find_tokenizer
from weightcast.storage.local import LocalLocation


@pytest.fixture(autouse=True)
def every_vocabulary_is_large(monkeypatch):
    monkeypatch.setattr("weightcast.canonical.tokenizer.tokenizer.LARGE_VOCABULARY", 0)


def spec_of(kind, folder):
    if kind == "byte-level":
        return json.loads(byte_level(special=["<s>"], pattern=LLAMA3_PATTERN).to_str())
    write_sentencepiece(folder / "spiece.model")
    spec = find_tokenizer(LocalLocation(folder)).spec()
    if kind == "whole words":  # No merge leads to this one, and its letters are no tokens.
        spec["model"]["ignore_merges"] = True
        spec["model"]["vocab"]["▁ζ☃"] = len(spec["model"]["vocab"])
    return spec


def loaded(spec, folder):
    write_json(folder / "tokenizer.json", spec)
    return find_tokenizer(LocalLocation(folder / "tokenizer.json"))


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece", "whole words"])
def test_it_gives_the_ids_of_the_whole(kind, tmp_path):
    spec = spec_of(kind, tmp_path)
    ours, whole = loaded(spec, tmp_path), tokenizers.Tokenizer.from_str(json.dumps(spec))
    for text in [*TEXTS[:24], "ζ☃", "a<s>the"]:
        narrow, ids = ours.for_texts([text]), whole.encode(text, add_special_tokens=False).ids
        assert narrow is not ours
        assert narrow.encode(text, add_bos=False) == ids
        assert narrow.decode(ids) == whole.decode(ids, skip_special_tokens=False)


def test_it_has_shed_what_other_texts_need(tmp_path):
    ours = loaded(spec_of("byte-level", tmp_path), tmp_path)
    assert len(ours.for_texts(["1"]).encode(TEXTS[0])) > len(ours.encode(TEXTS[0]))


def test_a_merge_that_the_library_refuses_is_refused_though_no_text_needs_it(tmp_path):
    spec = spec_of("byte-level", tmp_path)
    spec["model"]["merges"].append(["no such", "token"])
    with pytest.raises(InputError, match="cannot load it"):
        loaded(spec, tmp_path).for_texts(["1"])
