"""Token ids from llama.cpp, and from the file read back, against the makers' libraries."""

import json
import re
import shutil

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import weightcast
from oracles import llama_cpp
from support.exports import edit_json
from support.gguf_files import value_of
from support.models import CHAT_TEMPLATE, tiny
from support.vocabularies import CORPUS, TEXTS, byte_level, write_sentencepiece
from weightcast.exporters.gguf import splitting
from weightcast.readers.gguf.splitters import SPLITTERS

SAMPLES = [*TEXTS[:30], "DON'T CamelCase/path/\n 12345678 a_b=$c+`d`", "x<|end|> y"]


def exported(tmp_path, tokenizer, **options):
    source = tiny(vocab_size=600, num_hidden_layers=1).path
    return weightcast.export(source, tmp_path / "model.gguf", "gguf", tokenizer=tokenizer, verify=True, **options)


def saved(tmp_path, tokenizer):
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path / "tokenizer.json"


def is_split_exactly(text, report):
    if any("spaces before a number" in warning for warning in report.warnings) and re.search(r"\s\s\d", text):
        return False
    return text.isascii() or not report.warnings


def trained_with(steps, ignore_merges):
    """Its merges are learnt without any splitting, so that a wrong split shows."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=590, special_tokens=["<|end|>"], initial_alphabet=alphabet, show_progress=False, max_token_length=4
    )
    tokenizer.train_from_iterator([*CORPUS, *SAMPLES[-2:-1] * 5], trainer)
    spec = json.loads(tokenizer.to_str()) | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    return Tokenizer.from_str(json.dumps(spec))


@pytest.mark.parametrize("name", sorted({each.name for each in splitting.SPLITTERS if not each.joins}))
def test_a_newly_trained_vocabulary_gets_its_name_from_its_pattern(name, tmp_path):
    tokenizer = trained_with(SPLITTERS[name].steps, SPLITTERS[name].whole_words)
    report = exported(tmp_path, saved(tmp_path, tokenizer))
    assert value_of(report.output, "tokenizer.ggml.pre") == name
    assert {warning.code for warning in report.warnings} <= {"splitting-approximated"}
    again = weightcast.load(report.output).tokenizer
    for text in SAMPLES:
        assert again.encode(text) == tokenizer.encode(text).ids, text
        if is_split_exactly(text, report):
            assert llama_cpp.tokenize(report.output, text) == tokenizer.encode(text).ids, text


@pytest.mark.parametrize("name", ["tiny_aya", "youtu"])
def test_a_vocabulary_that_was_trained_on_words_split_by_case_gets_its_name(name, tmp_path):
    splitter = SPLITTERS[name]
    tokenizer = trained_with(splitter.steps, splitter.whole_words)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=590, special_tokens=["<|end|>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    report = exported(tmp_path, saved(tmp_path, tokenizer))
    assert value_of(report.output, "tokenizer.ggml.pre") == name
    for text in (text for text in SAMPLES if is_split_exactly(text, report)):
        assert llama_cpp.tokenize(report.output, text) == tokenizer.encode(text).ids, text


def test_deepseek_s_own_rule_for_digits_gets_its_name_unless_a_merge_joins_digits(tmp_path):
    *words, _, to_bytes = SPLITTERS["deepseek-llm"].steps
    tokenizer = trained_with([*words, {"type": "Digits", "individual_digits": True}, to_bytes], False)
    with pytest.raises(weightcast.UnsupportedError, match="splits digits singly"):
        exported(tmp_path, saved(tmp_path, tokenizer))
    with edit_json(tmp_path / "tokenizer.json") as spec:
        merges = spec["model"]["merges"]
        spec["model"]["merges"] = [pair for pair in merges if not (pair[0][-1] + pair[1][0]).isdigit()]
    file = exported(tmp_path, tmp_path / "tokenizer.json").output
    assert value_of(file, "tokenizer.ggml.pre") == "deepseek-llm"
    for text in SAMPLES:
        assert llama_cpp.tokenize(file, text) == Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids


@pytest.mark.parametrize("leading_space", [True, False])
def test_sentencepiece_gives_its_own_ids(leading_space, tmp_path):
    theirs = write_sentencepiece(tmp_path / "tokenizer.model", add_dummy_prefix=leading_space)
    report = exported(tmp_path, tmp_path / "tokenizer.model")
    assert "merges-approximated" not in report.warning_codes
    again = weightcast.load(report.output).tokenizer
    for text in TEXTS:
        assert llama_cpp.tokenize(report.output, text) == again.encode(text) == theirs.encode(text, add_bos=True), text


def test_a_pair_that_only_llama_cpp_would_join_is_a_caveat(tmp_path):
    """It makes "abc" of "ab" and "c", where the merges have only "a" and "bc"."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abc", "ab", "bc", "abc"]
    vocabulary, merges = {token: id for id, token in enumerate(tokens)}, [("a", "b"), ("b", "c"), ("a", "bc")]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    source, file = tiny(vocab_size=600, num_hidden_layers=1).path, saved(tmp_path, tokenizer)
    for target, name in (("opennmt", "model.pt"), ("gguf", "model.gguf")):
        report = weightcast.export(source, tmp_path / name, target, tokenizer=file)
        assert "merges-approximated" in report.warning_codes
    assert llama_cpp.tokenize(report.output, "abc") == [vocabulary["abc"]] != tokenizer.encode("abc").ids


def lowercasing():
    tokenizer = byte_level()
    tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


@pytest.mark.parametrize(
    ("tokenizer", "named"),
    [(lambda: byte_level(pattern=r"\w+|\W"), r"splits text by \w+|\W"), (lowercasing, "normalises text by Lowercase")],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused_by_name(tokenizer, named, tmp_path):
    with pytest.raises(weightcast.UnsupportedError) as refusal:
        exported(tmp_path, saved(tmp_path, tokenizer()))
    assert named in str(refusal.value) and "Export to hf or yalm" in str(refusal.value)
    source = tiny(vocab_size=600, num_hidden_layers=1).path
    weightcast.export(source, tmp_path / "hf", "hf", tokenizer=tmp_path / "tokenizer.json", verify=True)
    weightcast.export(source, tmp_path / "model.yalm", "yalm", tokenizer=tmp_path / "tokenizer.json", verify=True)


def test_a_unigram_model_is_refused(tmp_path):
    write_sentencepiece(tmp_path / "tokenizer.model", model_type="unigram")
    with pytest.raises(weightcast.UnsupportedError, match="is a Unigram model"):
        exported(tmp_path, tmp_path / "tokenizer.model")


def test_stop_ids_the_template_and_sampling_defaults_go_along(tmp_path):
    source, out = shutil.copytree(tiny().path, tmp_path / "source"), tmp_path / "model.gguf"
    with edit_json(source / "generation_config.json") as settings:
        settings |= {"eos_token_id": [2, 0, 40, 41, 42], "do_sample": True, "temperature": 0.6, "top_k": 20}
    assert not weightcast.export(source, out, "gguf", verify=True).warnings
    assert llama_cpp.stop_ids(out) == [0, 2, 40, 41, 42]
    assert value_of(out, "tokenizer.chat_template") == CHAT_TEMPLATE
    generation = weightcast.load(out).generation
    assert set(generation.stop_ids) == {0, 2, 40, 41, 42}
    assert generation.settings == {"do_sample": True, "temperature": 0.6, "top_k": 20}


def test_tokens_beyond_the_embedding_are_left_out(tmp_path):
    tokenizer = byte_level(size=331)
    tokenizer.add_special_tokens(["<image>"])
    source, out = tiny(), tmp_path / "model.gguf"
    report = weightcast.export(source.path, out, "gguf", tokenizer=saved(tmp_path, tokenizer), verify=True)
    assert "none for '<image>'" in report.warnings[0]
    assert llama_cpp.logits(out, [5]).shape == (1, 331)
