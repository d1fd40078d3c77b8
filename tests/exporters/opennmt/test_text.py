"""The token list, the tokenizer model and the config, through OpenNMT-py's own handling of text."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from transformers import AutoTokenizer

import weightcast
from oracles import opennmt
from support import vocabularies as made
from support.cli import run
from support.models import IDS, VOCAB, tiny
from support.vocabularies import write_json
from weightcast.readers.tokenizers import from_object

PROMPTS = [made.PROSE, "Crème brûlée, 世界你好 🙂", "two\nlines"]
ROOMY = 512


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(source, **options):
    report = weightcast.export(source, "m.pt", "opennmt", **options)
    vocabs, _ = opennmt.load("m.pt")
    return vocabs["src"].ids_to_tokens, " ".join([*report.warnings, *report.notes])


def changed_copy(**files):
    shutil.copytree(tiny().path, "source")
    for name, value in files.items():
        write_json(Path("source", f"{name}.json"), value)
    return "source"


def test_the_printed_command_works_as_it_is():
    out = Path("-my [é] $HOME's", 'ab: "c" #🙂\\.pt')
    result = run("export", "opennmt", tiny().path, f"./{out}", "--shards", 2, "--json")
    assert result.code == 0, result.err
    Path("prompts.txt").write_text("The quick brown fox\nthen naps\n")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(result.json["usage"][0], shell=True, env=os.environ | {"PATH": path}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert Path("completions.txt").read_bytes().count(b"\n") == 2


def test_the_first_token_written_is_transformers_choice():
    """Later ones need not be: onmt_translate skips a position after the prompt."""
    source, prompts = tiny(), ["The quick brown", "the lazy dog", "naps in the sun for", "fox jumps over"]
    tokens, _ = export(source.path)
    maker = AutoTokenizer.from_pretrained(source.path)
    best = [source.logits(maker.encode(prompt))[-1].argmax() for prompt in prompts]
    spelled = [" ".join(maker.tokenize(prompt)) for prompt in prompts]
    assert opennmt.complete(spelled, "-model", "m.pt", "-max_length", "1") == [tokens[id] for id in best]
    text = opennmt.Text("m.yaml")
    assert opennmt.complete(prompts, "-config", "m.yaml", "-max_length", "1") == [text.decode([id]) for id in best]


def test_byte_level_text_and_its_caveat():
    maker = made.byte_level(special=["<a>", "<b>", "<end>"])
    maker.add_tokens(["\t\t  ", "<｜wide｜>"])
    _, said = export(tiny(vocab_size=ROOMY).path, tokenizer=maker)
    text = opennmt.Text("m.yaml")
    for prompt in PROMPTS:
        assert text.encode(prompt) == maker.encode(prompt).ids
    assert text.decode(maker.encode("a\t\t  <｜wide｜>\n").ids) == "a\t\t  <｜wide｜>\n"
    assert "cannot split text before merging" in said


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize("given", ["tokenizer.model", "tokenizer.json"])
def test_sentencepiece_text_is_exact_from_either_file(given, kind):
    Path("in").mkdir()
    maker = made.write_sentencepiece(Path("in/tokenizer.model"), model_type=kind, vocab_size=400)
    if given == "tokenizer.json":
        Path("in/tokenizer.json").write_bytes(from_object(maker).json())
        Path("in/tokenizer.model").unlink()
    _, said = export(tiny(vocab_size=ROOMY).path, tokenizer="in")
    text = opennmt.Text("m.yaml")
    for prompt in filter(None, made.TEXTS):
        assert text.encode(prompt) == [maker.bos_id(), *maker.encode(prompt)]
        assert text.decode(maker.encode(prompt)) == prompt
    assert "exact ids" not in said


def test_another_kind_of_tokenizer_leaves_prompts_as_tokens():
    maker = made.word_suffix()
    _, said = export(tiny().path, tokenizer=maker)
    encoded = maker.encode("the tide")
    assert opennmt.Text("m.yaml").encode(" ".join(encoded.tokens)) == encoded.ids
    assert "cannot run this kind of tokenizer" in said


def test_rows_without_a_token_get_unique_names():
    tokens, _ = export(tiny().path)
    vocab = AutoTokenizer.from_pretrained(tiny().path).get_vocab()
    assert len(set(tokens)) == len(tokens) == VOCAB > len(vocab)
    assert {tokens[id]: name for name, id in vocab.items() if tokens[id] != name} == {"</s>": "<|im_end|>"}
    assert tokens[-2:] == ["<unk>", "<blank>"]
    assert Path("m.vocab.txt").read_text(encoding="utf-8").splitlines() == tokens


def test_a_token_without_a_row_is_named_and_left_out():
    tokens, said = export(changed_copy(added_tokens={"<pad>": VOCAB}))
    assert len(tokens) == VOCAB
    assert f"'<pad>' (id {VOCAB})" in said


def test_a_stop_token_without_a_row_is_refused():
    source = changed_copy(added_tokens={"<stop>": VOCAB}, tokenizer_config={"eos_token": "<stop>"})
    with pytest.raises(weightcast.InputError, match="stop token '<stop>'"):
        export(source)


def test_ordinary_tokens_give_up_opennmts_spellings():
    tokens, _ = export(changed_copy(added_tokens={"</s>": 320, "<blank>": 321, "averyunlikelytoken0": 322}))
    assert len(tokens) == VOCAB
    assert (tokens.index("</s>"), tokens.index("<blank>")) == (2, VOCAB - 1)


@pytest.mark.parametrize(
    ("special", "pad", "blank"),
    [
        (["<a>", "<pad>", "<end>"], "<pad>", "<pad>"),
        (["<|reserved_0|>", "<b>", "<end>"], "<end>", "<|reserved_0|>"),
        (["<a>", "<b>", "<end>"], "<end>", "ÿ"),  # 0xFF, which no UTF-8 text holds.
    ],
)
def test_a_full_vocabulary_spares_a_token_that_prompts_never_hold(special, pad, blank):
    maker = made.byte_level(VOCAB, special)
    source = changed_copy(tokenizer=json.loads(maker.to_str()), tokenizer_config={"pad_token": pad})
    tokens, _ = export(source)
    assert (len(tokens), tokens.index("<blank>")) == (VOCAB, maker.token_to_id(blank))


@pytest.mark.parametrize("has_nul", [True, False])
def test_with_nothing_to_spare_blank_is_the_nul_byte_or_a_new_row(has_nul):
    words = {f"w{id}": id for id in range(VOCAB - 1)} | {"Ā" if has_nul else "last": VOCAB - 1}
    maker = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
    maker.decoder = tokenizers.decoders.ByteLevel()
    source = tiny("llama-tied")
    tokens, said = export(source.path, tokenizer=maker)
    assert tokens[VOCAB - has_nul :] == ["<blank>"]
    assert ("NUL byte" if has_nul else f"{VOCAB + 1} logits") in said
    logits = opennmt.logits("m.pt", IDS)
    np.testing.assert_allclose(logits[:, :VOCAB], source.logits(), atol=1e-4)
    assert (logits[:, VOCAB:] == -1e4).all()


def test_no_tokenizer_is_refused():
    Path(changed_copy(), "tokenizer.json").unlink()
    with pytest.raises(weightcast.InputError, match="tokenizer="):
        export("source")
