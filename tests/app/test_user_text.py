"""The texts of --calibrate and --verify-text, and what an export reports of its verification."""

import json
import os
import random

import numpy as np
import pytest

import weightcast
from support.any_class import tiny_of
from support.cli import run
from support.models import CORPUS, tiny
from support.sources import files_of, payload
from weightcast.calibration.cache import Folder, Saved
from weightcast.common import limits

TEXTS = [CORPUS, 'Größe, "quoted"\nand a second line.', "The last one."]
OBJECTS = [{"text": text} for text in TEXTS]
LINES = "".join(json.dumps(each) + "\n" for each in OBJECTS)


def exported(out, text):
    report = weightcast.export(tiny().path, out, "hf", quant="fp8-static", calibrate=text, verify_text=text)
    return payload(files_of(out)), report.figures


@pytest.fixture(scope="module")
def from_lines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lines")
    (folder / "text.jsonl").write_text(LINES)
    return exported(folder / "out", folder / "text.jsonl")


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.json", json.dumps(OBJECTS, indent=2), "utf-8-sig"),
        ("a.json", json.dumps(TEXTS, ensure_ascii=False), "utf-16"),
        ("no-suffix", json.dumps(OBJECTS), "utf-8"),
        ("a.txt", "\n" + json.dumps(TEXTS, indent=1), "utf-8"),
    ],
    ids=["objects", "texts", "no suffix", "texts without a suffix"],
)
def test_a_json_array_is_read_as_its_lines_are(name, text, encoding, from_lines, tmp_path):
    (tmp_path / name).write_text(text, encoding=encoding)
    assert exported(tmp_path / "out", tmp_path / name) == from_lines


@pytest.mark.parametrize("given", [TEXTS, tuple(OBJECTS)], ids=["texts", "objects"])
def test_a_list_is_read_as_its_lines_are_and_is_not_published(given, from_lines, tmp_path):
    assert exported(tmp_path / "out", given) == from_lines
    assert TEXTS[-1] not in (tmp_path / "out" / "weightcast.json").read_text()
    assert weightcast.verify(tmp_path / "out", verify_text=iter(given)).steps["logits"].figures == from_lines[1]


def test_another_list_is_another_job(tmp_path):
    def status(texts):
        options = {"quant": "fp8-static", "calibrate": texts, "skip_unchanged": True, "force": True}
        return weightcast.export(tiny().path, tmp_path / "out", "hf", **options).status

    assert [status(TEXTS), status(TEXTS), status(TEXTS[::-1])] == ["written", "skipped", "written"]


def test_prose_may_begin_with_a_bracket(tmp_path):
    (tmp_path / "text").write_text('["Hush," she said.] The fox jumps.')
    assert weightcast.export(tiny().path, tmp_path / "out", "hf", verify_text=tmp_path / "text").figures["tokens"] > 9


def test_an_array_past_the_limit_is_refused_and_its_lines_are_not(tmp_path, monkeypatch):
    model = weightcast.load(tiny().path)
    weightcast.export(model, tmp_path / "out", "hf")
    monkeypatch.setattr(limits, "JSON_BYTES", 100)
    (tmp_path / "a.json").write_text(json.dumps(OBJECTS))
    with pytest.raises(weightcast.InputError, match="Save it as JSON lines"):
        weightcast.verify(tmp_path / "out", model, verify_text=tmp_path / "a.json")
    (tmp_path / "a.json").write_text(LINES)
    assert weightcast.verify(tmp_path / "out", model, verify_text=tmp_path / "a.json").ok


@pytest.mark.parametrize("keyword", ["calibrate", "verify_text"])
@pytest.mark.parametrize(
    ("given", "message"),
    [([], "empty list"), (["a b", 3], "Item 2 of the list in"), (3, "type int"), ([__file__], "not a list of files")],
)
def test_a_bad_list_is_refused(keyword, given, message, tmp_path):
    with pytest.raises(weightcast.InputError, match=message) as caught:
        weightcast.export(
            tiny().path, tmp_path / "out", "hf", quant="fp8-static", **{"calibrate": TEXTS, keyword: given}
        )
    assert f"{keyword}=" in str(caught.value)


@pytest.mark.parametrize(
    "command",
    [
        "export hf MODEL OUT --quant nvfp4 --calibrate URL",
        "export hf MODEL OUT --verify-text URL --json",
        "export hf MODEL OUT --verify-text URL --verify-text URL&x",
        "export hf MODEL OUT --tp=2 URL",
        "export hf MODEL OUT URL",
        "run MODEL --perplexity URL",
        "apply URL",
    ],
)
def test_no_message_shows_the_secrets_of_a_url(command, tmp_path):
    url = "https://user:hush@127.0.0.1/text?X-Amz-Signature=hush&more=hush"
    places = {"MODEL": tiny().path, "OUT": tmp_path / "out"}
    result = run(*(places.get(word, word.replace("URL", url)) for word in command.split()))
    assert result.code == 2 and "hush" not in result.err + result.out


@pytest.mark.parametrize(("target", "name"), [("hf", "out"), ("gguf", "m.gguf")])
def test_what_was_measured_is_reported_everywhere(target, name, tmp_path):
    (text := tmp_path / "text").write_text(CORPUS)
    command = ["export", target, tiny().path, tmp_path / name, "--dtype", "bf16", "--verify-text", text, "--force"]
    said, reported = run(*command).out, run(*command, "--max-kl", 1, "--json").json["figures"]
    figures = weightcast.verify(tmp_path / name, verify_text=text).steps["logits"].figures
    stored = json.loads(next(tmp_path.rglob("*weightcast.json")).read_text())["verification"]
    assert reported == stored["figures"] == figures and figures["kl_divergence"] > 0
    assert stored["max_kl"] == 1 and set(stored["steps"].values()) == {"passed"}
    assert f"KL {figures['kl_divergence']:.3g}" in said and f"to {figures['perplexity_after']:.5g}" in said


def test_a_gate_that_is_added_to_a_recipe_reaches_the_manifest(tmp_path):
    recipe = f'source = "{tiny().path}"\n[[export]]\ntarget = "hf"\nout = "out"\ndtype = "bf16"\n'
    (tmp_path / "recipe.toml").write_text(recipe)
    assert not weightcast.apply(tmp_path / "recipe.toml")[0].figures
    assert "verification" not in json.loads((tmp_path / "out" / "weightcast.json").read_text())
    (tmp_path / "recipe.toml").write_text(f"max_kl = 1\n{recipe}")
    [report] = weightcast.apply(tmp_path / "recipe.toml")
    stored = json.loads((tmp_path / "out" / "weightcast.json").read_text())
    assert report.status == "skipped" and stored["verification"]["figures"] == report.figures != {}
    assert weightcast.verify(tmp_path / "out").ok and sorted(os.listdir(tmp_path)) == ["out", "recipe.toml"]


def test_a_bound_that_could_never_be_measured_is_refused_at_once(tmp_path):
    command = ["export", "hf", tiny("llama").path, tmp_path / "out", "--set", "model_type=unknown"]
    refused = run(*command, "--max-kl", 0.1, "--dry-run")
    assert refused.code == 2 and "--reference transformers --max-kl 0.1" in refused.err
    (tmp_path / "text").write_text(CORPUS)
    assert "is not scored" in run(*command, "--verify-text", tmp_path / "text").err


def test_transformers_measures_the_bound_for_a_model_known_by_name(tmp_path):
    tiny_of("ctrl").save_pretrained(tmp_path / "source")
    assert run("export", "hf", tmp_path / "source", tmp_path / "out", "--dtype", "bf16", "--max-kl", 0.1).code == 2
    assert run("export", "hf", tmp_path / "source", tmp_path / "out", "--dtype", "bf16").code == 0
    assert run("verify", tmp_path / "out", "--reference", "transformers", "--max-kl", 0.1).code == 0


def test_a_text_that_could_never_be_scored_is_refused_at_once(tmp_path):
    with pytest.raises(weightcast.InputError, match="too little text"):
        weightcast.export(tiny().path, tmp_path / "out", "hf", verify_text=["a"], dry_run=True)
    with pytest.raises(weightcast.InputError, match="needs a tokenizer"):
        weightcast.export(tiny().module, tmp_path / "out", "hf", verify_text=TEXTS, dry_run=True)


def test_a_damaged_calibration_cache_is_never_used(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    root = tmp_path / "weightcast" / "calibration"
    (root / "of-a-job-long-dead").mkdir(parents=True)
    os.utime(root / "of-a-job-long-dead", (0, 0))
    cache, states = Folder("key"), np.arange(9000, dtype=np.float32).reshape(9, 1000)
    cache.save("a", Saved({"a": 2.0}, {"states": states}))
    assert os.listdir(root) == ["key"] and cache.load("a").header == {"a": 2.0}
    file = root / "key" / "a.npz"
    whole, chance = file.read_bytes(), random.Random(0)
    damaged = [b"", whole[:500], whole.replace(b"(9, 1000)", b"(1, 1000)"), whole.replace(b"(9, 1000)", b"((9, 100)")]
    for at in (*range(700), *range(len(whole) - 200, len(whole))):
        damaged.append(whole[:at] + chance.randbytes(1) + whole[at + 1 :])
    for data in damaged:
        file.write_bytes(data)
        found = cache.load("a")
        assert found is None or (found.header == {"a": 2.0} and np.array_equal(found.arrays["states"], states))
