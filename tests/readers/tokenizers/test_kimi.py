"""Kimi's tiktoken.model, against tiktoken."""

import pytest

import weightcast
from oracles import llama_cpp
from support.folders import copied
from support.gguf_files import value_of
from support.quantized import options_for
from support.vocabularies import TEXTS, write_kimi

SAMPLES = [*TEXTS[:30], "DON'T CamelCase/path/\n 12345678 世界hello你好<|im_end|> y"]


@pytest.fixture
def kimi(tmp_path):
    source = copied(tmp_path, "deepseek-v3", vocab_size=900, rms_norm_eps=1e-6)
    (source / "tokenizer.json").unlink()
    return source, write_kimi(source)


def test_the_folder_and_its_gguf_give_the_ids_of_tiktoken(kimi, tmp_path):
    source, theirs = kimi
    file = weightcast.export(source, tmp_path / "model.gguf", "gguf", verify=True).output
    assert value_of(file, "tokenizer.ggml.pre") == "kimi-k2"
    read, read_back = weightcast.load(source).tokenizer, weightcast.load(file).tokenizer
    for text in SAMPLES:
        expected = theirs.encode(text, allowed_special="all")
        assert read.encode(text) == read_back.encode(text) == expected, text
        if text.isascii():  # llama.cpp only approximates the pattern's classes of letters.
            assert llama_cpp.tokenize(file, text) == expected, text


def test_it_reads_the_calibration_text_and_then_travels_as_it_is(kimi, tmp_path):
    source, out = kimi[0], tmp_path / "out"
    weightcast.export(source, out, "hf", verify=True, **options_for("fp8-static"))
    for name in ("tiktoken.model", "tokenization_kimi.py", "tokenizer_config.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert not (out / "tokenizer.json").exists()
