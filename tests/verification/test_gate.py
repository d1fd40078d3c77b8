import json
import math
import os

import pytest
import torch
from transformers import AutoTokenizer

import weightcast
from support.cli import run
from support.models import CONTEXT, CORPUS, tiny
from weightcast.verification import text_scoring

TEXT = (CORPUS + " Größe\n") * 9


def test_an_export_above_the_bound_is_not_published(tmp_path):
    command = ["export", "yalm", tiny().path, tmp_path / "m.yalm", "--dtype", "fp8", "--max-kl"]
    result = run(*command, 1e-5)
    assert result.code == 3 and "above --max-kl 1e-05" in result.err
    assert not (tmp_path / "m.yalm").exists()
    assert run(*command, 0.5, "--json").json["verified"]
    assert run("verify", tmp_path / "m.yalm", "--max-kl", 1e-5).code == 3
    assert weightcast.verify(tmp_path / "m.yalm", max_kl=0.5).steps["logits"].status == "passed"


def test_a_bound_that_cannot_be_measured_fails(tmp_path):
    weightcast.export(tiny().module, tmp_path / "out", "hf")
    with pytest.raises(weightcast.VerificationError, match="max_kl= needs logits"):
        weightcast.verify(tmp_path / "out", max_kl=1)


def test_a_text_that_cannot_be_scored_is_named(tmp_path):
    (text := tmp_path / "sample.txt").write_text("A few words.")
    weightcast.export(tiny().path, tmp_path / "out", "hf", overrides={"model_type": "unknown"})
    [remark] = weightcast.verify(tmp_path / "out", verify_text=text).steps["logits"].not_checked
    assert str(text) in remark
    with pytest.raises(weightcast.VerificationError, match="max_kl= was to be measured on"):
        weightcast.verify(tmp_path / "out", verify_text=text, max_kl=1)


def test_a_recipe_holds_an_output_that_is_up_to_date_to_a_new_bound(tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    recipe = f'source = "{tiny().path}"\n[[export]]\ntarget = "yalm"\nout = "m.yalm"\ndtype = "fp8"\n'
    (tmp_path / "recipe.toml").write_text(recipe)
    weightcast.apply(tmp_path / "recipe.toml")
    (tmp_path / "recipe.toml").write_text('max_kl = 1e-5\nverify_text = "text"\n' + recipe)
    assert run("apply", tmp_path / "recipe.toml").code == 3


def perplexity_in_transformers(module):
    ids = AutoTokenizer.from_pretrained(tiny().path).encode(TEXT, add_special_tokens=False)
    sequences = [torch.tensor([ids[start : start + CONTEXT]]) for start in range(0, len(ids), CONTEXT)]
    assert len(sequences) > 2
    with torch.no_grad():
        loss = sum(module(each, labels=each).loss.item() * (each.numel() - 1) for each in sequences)
    return math.exp(loss / (len(ids) - len(sequences)))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_the_perplexities_are_those_of_transformers(encoding, newline, tmp_path, monkeypatch):
    monkeypatch.setattr(text_scoring, "LOGITS_AT_ONCE", 331 * 50)
    (tmp_path / "text").write_text(TEXT, encoding=encoding, newline=newline)
    weightcast.export(tiny().path, tmp_path / "out", "hf", dtype="bf16")
    figures = weightcast.verify(tmp_path / "out", verify_text=tmp_path / "text").steps["logits"].figures
    assert figures["perplexity_before"] == pytest.approx(perplexity_in_transformers(tiny().module), rel=2e-5)
    rounded = tiny(dtype="bfloat16").module
    assert figures["perplexity_after"] == pytest.approx(perplexity_in_transformers(rounded), rel=2e-5)
    assert figures["perplexity_after"] != pytest.approx(figures["perplexity_before"], rel=2e-5)


def test_json_lines_are_scored_by_their_texts(tmp_path):
    (tmp_path / "text.jsonl").write_text(json.dumps({"id": 1, "text": TEXT}) + "\n")
    weightcast.export(tiny().path, tmp_path / "out", "hf")
    figures = weightcast.verify(tmp_path / "out", verify_text=tmp_path / "text.jsonl").steps["logits"].figures
    assert figures["perplexity_before"] == pytest.approx(perplexity_in_transformers(tiny().module), rel=2e-5)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("flags", [["--verify-text"], ["--quant", "nvfp4", "--calibrate"]])
def test_a_pipe_is_refused_as_it_cannot_be_read_twice(flags, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    result = run("export", "hf", tiny().path, tmp_path / "out", *flags, tmp_path / "pipe")
    assert result.code == 2 and "Give a file" in result.err


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        (None, [], "cannot be read"),
        (b" \n", [], "is empty"),
        (b"caf\xe9 au lait", [], "not UTF-8"),
        (b'{"text": "a"}\n{"prompt": "b"}', [], "Line 2"),
        (b"ab", ["--max-kl", "nan"], "0 or more"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(data, flags, message, tmp_path):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    result = run("export", "hf", tiny().path, tmp_path / "out", "--verify-text", tmp_path / "text", *flags)
    assert result.code == 2 and message in result.err
    assert not (tmp_path / "out").exists()
