"""`compare`: two models or exports on one text."""

import json
import shutil

import pytest
import torch
import transformers

import weightcast
from support.cli import run
from support.exports import edit_json, source_of
from support.models import tiny
from weightcast.calibration.sample import HELD_OUT

TEXTS = ["The quick brown fox jumps over the lazy dog.", "def f(x):\n    return x + 1\n"]


def test_the_figures_are_those_of_transformers(tmp_path):
    first, second = tiny("llama").path, tiny("mistral").path
    found = weightcast.compare(first, second, text=TEXTS)
    models = [transformers.AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32) for each in (first, second)]
    sequences = [torch.tensor(weightcast.load(first).tokenizer.encode(text)) for text in TEXTS]
    with torch.no_grad():
        a, b = (torch.cat([model(ids[None]).logits[0, :-1] for ids in sequences]).log_softmax(-1) for model in models)
    following = torch.cat([ids[1:] for ids in sequences])
    assert found.tokens == len(following)
    assert found.kl_divergence == pytest.approx((a.exp() * (a - b)).sum(-1).mean().item(), rel=1e-3)
    assert found.top1_agreement == pytest.approx((a.argmax(-1) == b.argmax(-1)).float().mean().item())
    for perplexity, logits in ((found.perplexity_a, a), (found.perplexity_b, b)):
        assert perplexity == pytest.approx(torch.nn.functional.nll_loss(logits, following).exp().item(), rel=1e-3)


@pytest.mark.parametrize(
    ("target", "name", "options"),
    [
        ("hf", "out", {"quant": "fp8"}),
        ("trtllm", "out", {"quant": "fp8", "kv_cache": "fp8", "tp": 2}),
        ("gguf", "out.gguf", {"quant": "q4_0"}),
        ("yalm", "out.yalm", {"quant": "int4"}),
        ("opennmt", "out.pt", {"dtype": "fp16"}),
        ("onnx", "out", {"dtype": "fp16"}),
    ],
)
def test_it_gives_what_the_export_reports_in_its_text_json_and_manifest(target, name, options, tmp_path):
    source, out, text = source_of("tiled").path, tmp_path / name, tmp_path / "text.json"
    text.write_text(json.dumps(TEXTS))
    flags = [part for key, value in options.items() for part in (f"--{key.replace('_', '-')}", value)]
    figures = run("export", target, source, out, *flags, "--verify-text", text, "--json").json["figures"]
    assert json.loads(next(tmp_path.rglob("*weightcast.json")).read_text())["verification"]["figures"] == figures
    said = run("export", target, source, out, *flags, "--verify-text", text, "--force")
    assert all(word in said.out + said.err for word in ("KL", "top-1", "perplexity"))

    found = run("compare", source, out, "--text", text, "--json").json
    assert found["kl_divergence"] > 0
    found |= {"perplexity_before": found["perplexity_a"], "perplexity_after": found["perplexity_b"]}
    assert {key: found[key] for key in figures} == pytest.approx(figures, rel=1e-2)


def test_the_default_text_is_the_held_out_one():
    result = run("compare", tiny().path, tiny().path)
    tokens = weightcast.compare(tiny().path, tiny().path, text=HELD_OUT).tokens
    assert f"on {tokens:,} tokens of the built-in text" in result.err
    assert result.out.split()[:6] == ["KL", "divergence", "0", "top-1", "agreement", "100.0%"]


def test_other_vocabularies_are_refused_and_so_is_no_text(tmp_path):
    other = shutil.copytree(tiny().path, tmp_path / "other")
    with edit_json(other / "tokenizer.json") as tokenizer:
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]
    with pytest.raises(weightcast.InputError, match="give their ids to different tokens"):
        weightcast.compare(tiny().path, other)
    with pytest.raises(weightcast.InputError, match="is empty"):
        weightcast.compare(tiny().path, tiny().path, text=[" "])

    (other / "tokenizer.json").unlink()
    (other / "tokenizer_config.json").unlink()
    with pytest.raises(weightcast.InputError, match="Give one with tokenizer="):
        weightcast.compare(other, other)
    assert weightcast.compare(other, other, text=TEXTS, tokenizer=tiny().path).kl_divergence == 0

    with edit_json(other / "config.json") as config:
        config["model_type"] = "unknown"
    with pytest.raises(weightcast.UnsupportedError, match="knows by name only"):
        weightcast.compare(tiny().path, other)
