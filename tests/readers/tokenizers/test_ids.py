"""Each kind of tokenizer gives its maker's ids, and so do the files that we pass on."""

import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from support import vocabularies as made
from support.vocabularies import TEXTS, write_json
from weightcast import UnsupportedError
from weightcast.readers.tokenizers import find_tokenizer, from_object
from weightcast.storage.local import LocalLocation


def assert_same_ids(path, encode, texts=TEXTS, first=()):
    """`first` is what must come before each text."""
    tokenizer = find_tokenizer(LocalLocation(path)) if isinstance(path, Path) else path
    expected = [[*first, *encode(text)] for text in texts]
    assert [tokenizer.encode(text) for text in texts] == expected
    return tokenizer, expected


def in_transformers(tokenizer, folder):
    folder.mkdir()
    for name, data in tokenizer.files().items():
        (folder / name).write_bytes(data)
    return AutoTokenizer.from_pretrained(folder)


SENTENCEPIECE = {
    "llama 2": {},
    "no leading space": {"add_dummy_prefix": False},
    "no byte fallback": {"byte_fallback": False, "vocab_size": 220},
    "other special ids": {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "control_symbols": ["[INST]"]},
    "user-defined": {"user_defined_symbols": ["<br>", "a+(b", "=="]},
    "squeezed spaces": {"remove_extra_whitespaces": True},
    "unigram": {"model_type": "unigram", "vocab_size": 360, "remove_extra_whitespaces": True},
}


@pytest.mark.parametrize("options", SENTENCEPIECE.values(), ids=SENTENCEPIECE)
def test_sentencepiece(tmp_path, options):
    maker = made.write_sentencepiece(tmp_path / "tokenizer.model.v3", **options)
    texts = [*TEXTS, "x<br>y <br> a+(b"]
    tokenizer, ids = assert_same_ids(tmp_path, maker.encode, texts, [maker.bos_id()])
    assert (tokenizer.kind, tokenizer.spelling, tokenizer.size) == ("sentencepiece", "sentencepiece", len(maker))
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.unk_id) == (maker.bos_id(), maker.eos_id(), maker.unk_id())
    assert tokenizer.decode(ids[0], skip_special=True) == made.PROSE
    assert in_transformers(tokenizer, tmp_path / "out")(texts).input_ids == ids


def test_sentencepiece_with_its_default_normalisation(tmp_path):
    maker = made.write_sentencepiece(
        tmp_path / "tokenizer.model", normalization_rule_name="nmt_nfkc", remove_extra_whitespaces=True, bos_id=-1
    )
    assert_same_ids(tmp_path, maker.encode)


def test_sentencepiece_bytes_are_exact(tmp_path):
    maker = made.write_sentencepiece(tmp_path / "tokenizer.model")
    tokens = find_tokenizer(LocalLocation(tmp_path)).tokens()
    assert sorted(token.data for token in tokens if token.kind == "byte") == [bytes([n]) for n in range(256)]
    for text in filter(None, TEXTS):
        assert b"".join(tokens[id].data for id in maker.encode(text)) == b" " + text.encode()


def test_a_config_can_switch_off_bos(tmp_path):
    maker = made.write_sentencepiece(tmp_path / "tokenizer.model")
    write_json(tmp_path / "tokenizer_config.json", {"add_bos_token": False})
    tokenizer, ids = assert_same_ids(tmp_path, maker.encode)
    assert in_transformers(tokenizer, tmp_path / "out")(TEXTS).input_ids == ids


def test_sentencepiece_of_whole_words_is_refused(tmp_path):
    made.write_sentencepiece(tmp_path / "tokenizer.model", model_type="word", byte_fallback=False, vocab_size=20)
    with pytest.raises(UnsupportedError, match="not a BPE or unigram"):
        find_tokenizer(LocalLocation(tmp_path)).encode("a")


def test_tiktoken_has_llama_3s_pattern_and_special_tokens(tmp_path):
    maker = made.write_tiktoken(tmp_path / "tokenizer.model")
    ranks = maker.n_vocab
    tokenizer, ids = assert_same_ids(tmp_path, maker.encode, first=[ranks])
    assert (tokenizer.kind, tokenizer.size, tokenizer.eos_id) == ("tiktoken", ranks + 256, ranks + 1)
    assert tokenizer.encode("<|eom_id|><|eot_id|>", add_bos=False) == [ranks + 8, ranks + 9]
    assert tokenizer.spellings[-1] == "<|reserved_special_token_247|>"
    assert [t.data for t in tokenizer.tokens()[:ranks]] == maker.decode_tokens_bytes(range(ranks))
    assert in_transformers(tokenizer, tmp_path / "out")(TEXTS).input_ids == ids

    write_json(tmp_path / "params.json", {"dim": 4096})
    before_3_1 = find_tokenizer(LocalLocation(tmp_path))
    assert before_3_1.spellings[ranks + 8 :][:2] == ["<|reserved_special_token_4|>", "<|eot_id|>"]


def test_another_makers_tiktoken_is_refused(tmp_path):
    made.write_tiktoken(tmp_path / "qwen.tiktoken")
    with pytest.raises(UnsupportedError, match="not Llama 3's"):
        find_tokenizer(LocalLocation(tmp_path / "qwen.tiktoken")).encode("a")


@pytest.mark.parametrize("listed", [None, ["<unk>", "<s>", "</s>", "[THINK]"]])
def test_tekken(tmp_path, listed):
    special = listed and [{"rank": n, "token_str": text, "is_control": True} for n, text in enumerate(listed)]
    maker = made.write_tekken(tmp_path / "tekken.json", special_tokens=special)
    tokenizer, ids = assert_same_ids(tmp_path, lambda text: [30 + rank for rank in maker.encode(text)], first=[1])
    assert (tokenizer.size, tokenizer.eos_id) == (30 + maker.n_vocab, 2)
    assert (tokenizer.spellings[3], tokenizer.spellings[29]) == ("[THINK]" if listed else "[INST]", "<SPECIAL_29>")
    assert in_transformers(tokenizer, tmp_path / "out")(TEXTS).input_ids == ids


@pytest.mark.parametrize(
    "config",
    [
        {"tokenizer_class": "GPT2Tokenizer"},
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
        {"tokenizer_class": "Qwen2Tokenizer"},
    ],
    ids=str,
)
def test_vocab_with_merges(tmp_path, config):
    made.write_vocab_and_merges(made.byte_level(special=["<|endoftext|>"]), tmp_path)
    write_json(tmp_path / "tokenizer_config.json", config)
    maker, texts = AutoTokenizer.from_pretrained(tmp_path), [*TEXTS, "a<|endoftext|>b"]
    tokenizer, ids = assert_same_ids(tmp_path, maker.encode, texts)
    assert tokenizer.eos_id == maker.eos_token_id
    assert ("#", "#") in tokenizer.each_merge()
    assert in_transformers(tokenizer, tmp_path / "out")(texts).input_ids == ids


def test_metaseqs_files_keep_their_ids_and_start_with_eos(tmp_path):
    maker = made.byte_level(special=["<s>", "<pad>", "</s>", "<unk>"])
    made.write_vocab_and_merges(maker, tmp_path, "gpt2-vocab.json", "gpt2-merges.txt")
    tokenizer, ids = assert_same_ids(tmp_path, lambda text: maker.encode(text).ids, first=[2])
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id, tokenizer.unk_id) == (2, 2, 1, 3)
    assert in_transformers(tokenizer, tmp_path / "out")(TEXTS).input_ids == ids


def test_gpt1(tmp_path):
    trained, original = made.word_suffix(), tmp_path / "original"
    original.mkdir()
    made.write_vocab_and_merges(trained, original, "encoder_bpe_40000.json", "vocab_40000.bpe")
    made.write_vocab_and_merges(trained, tmp_path)
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "OpenAIGPTTokenizer"})
    tokenizer, ids = assert_same_ids(original, AutoTokenizer.from_pretrained(tmp_path).encode)
    assert (tokenizer.spelling, tokenizer.bos_id, tokenizer.eos_id) == ("word-suffix", None, None)
    assert b"".join(tokenizer.tokens()[id].data for id in tokenizer.encode("The Tide")) == b"the tide "
    assert in_transformers(tokenizer, tmp_path / "out")(TEXTS).input_ids == ids


def test_objects(tmp_path):
    plain = made.byte_level(special=["<end>"])
    plain.enable_truncation(4)
    before = plain.to_str()
    snapshot = from_object(plain)
    assert plain.to_str() == before
    plain.no_truncation()
    assert_same_ids(snapshot, lambda text: plain.encode(text).ids)

    processor = made.write_sentencepiece(tmp_path / "sp.model")
    assert_same_ids(from_object(processor), processor.encode, first=[1])

    wrapped = in_transformers(snapshot, tmp_path / "out")
    wrapped.add_special_tokens({"eos_token": "<turn>"})
    wrapped.chat_template = "{{ messages }}"
    tokenizer, _ = assert_same_ids(from_object(wrapped), wrapped.encode, [*TEXTS, "a<turn>"])
    assert (tokenizer.eos_id, tokenizer.chat_template) == (plain.get_vocab_size(), "{{ messages }}")


@pytest.mark.parametrize("style", ["byte-level", "metaspace"])
def test_the_format_of_tokenizers_1_becomes_one_that_transformers_reads(tmp_path, style):
    """transformers holds `tokenizers` below 1.0, so the new file is derived here as that release writes it."""
    maker = made.byte_level(special=["<s>"], pattern=made.TEKKEN_PATTERN)
    old = json.loads(maker.to_str())
    split = {"type": "Split", "pattern": {"Regex": {"pattern": made.TEKKEN_PATTERN, "syntax": "oniguruma"}}}
    new = {"piece_normalizer": None, "pre_tokenizer": split, "model": old["model"] | {"byte_level": True}}
    if style == "metaspace":
        maker.pre_tokenizer = made.pre_tokenizers.Metaspace(prepend_scheme="first")
        marks = {"type": "Metaspace", "replacement": "▁", "prepend": "first", "whitespace_match": "only_space"}
        split = {"type": "Split", "pattern": {"String": "▁"}, "behavior": "MergedWithNext"}
        new = {"piece_normalizer": marks, "pre_tokenizer": split}
    template = {"type": "TemplateProcessing", "single": [{"ids": [0], "type_id": 0}, {"seq": "A", "type_id": 0}]}
    write_json(tmp_path / "tokenizer.json", old | new | {"version": "2.0", "post_processor": template})
    tokenizer, ids = assert_same_ids(tmp_path, lambda text: maker.encode(text).ids, first=[0])
    assert in_transformers(tokenizer, tmp_path / "out")(TEXTS).input_ids == ids
