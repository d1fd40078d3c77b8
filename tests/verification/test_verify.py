import pickle
import shutil
from unittest.mock import Mock

import numpy as np
import pytest

import weightcast
from support.cli import run
from support.exports import NAMES, edit_json, edit_safetensors, foreign_copy, source_of
from support.models import CASES, CONTEXT, FAMILIES, tiny, write_tokenizer
from weightcast.canonical import rewrite
from weightcast.engines.forward import NumpySession
from weightcast.verification import transformers_reference
from weightcast.verification.distance import distance

NOT_IN_OPENNMT = {"mixtral", "qwen3", "qwen3-moe", "gemma2", "gemma3", "opt-350m", "gpt1", "phi3-longrope"}
NOT_IN_OPENNMT |= {f"llama-{scaling}" for scaling in ("linear", "dynamic", "llama3", "yarn")} | {"mistral-window"}
OPTIONS = {"trtllm": {"tp": 2, "dtype": "bf16"}, "opennmt": {"dtype": "fp16"}, "yalm": {}, "onnx": {}, "hf": {}}
MATRIX = [(case, target) for target in OPTIONS for case in CASES if target != "opennmt" or case not in NOT_IN_OPENNMT]


def statuses(report):
    return {name: step.status for name, step in report.steps.items()}


@pytest.fixture
def out(tmp_path):
    weightcast.export(tiny().path, tmp_path / "out", "trtllm", tp=2)
    return tmp_path / "out"


@pytest.mark.parametrize(("case", "target"), MATRIX)
def test_no_clean_export_fails(case, target, tmp_path):
    out = tmp_path / NAMES.get(target, "out")
    weightcast.export(tiny(case).path, out, target, **OPTIONS[target])
    report = weightcast.verify(out)
    assert statuses(report) | {"logits": "passed"} == dict.fromkeys(report.steps, "passed")
    assert not any(step.not_checked for step in report.steps.values())
    assert report.steps["logits"].figures["kl_divergence"] < 0.01


@pytest.mark.parametrize(
    ("target", "options", "least", "most"),
    [
        ("trtllm", {"tp": 2, "quant": "fp8", "kv_cache": "fp8"}, 1e-4, 0.04),
        ("trtllm", {"tp": 2, "quant": "int4-group", "dtype": "fp16"}, 0.005, 0.3),
        ("trtllm", {"quant": "int8-wo", "dtype": "fp16"}, 0, 1e-4),
        ("hf", {"quant": "fp8"}, 1e-4, 0.02),
        ("yalm", {"quant": "int8"}, 1e-6, 0.002),
        ("yalm", {"dtype": "fp8"}, 0.002, 0.1),
    ],
)
def test_quantised_values_pass_and_their_cost_is_reported(target, options, least, most, tmp_path):
    out = tmp_path / NAMES.get(target, "out")
    weightcast.export(source_of("tiled").path, out, target, **options)
    report = weightcast.verify(out)
    assert "values within " in report.steps["values"].summary
    assert report.steps["logits"].status == "reported"
    assert len(report.steps["logits"].not_checked) == (options.get("quant") == "int8-wo")
    assert ("with activations" in report.steps["logits"].summary) == (options.get("quant") == "fp8")
    assert least < report.steps["logits"].figures["kl_divergence"] < most


def test_the_figures_are_those_of_torch():
    import torch

    ours, truth = np.random.default_rng(0).normal(size=(2, 9, 50)).astype(np.float32)
    ours[:3] = truth[:3] + 1
    log_ours, log_truth = (torch.from_numpy(each).log_softmax(-1) for each in (ours, truth))
    expected = torch.nn.functional.kl_div(log_ours, log_truth, reduction="batchmean", log_target=True).item()
    assert distance(ours, truth) == pytest.approx((abs(ours - truth).max(), expected, 3 / 9), rel=1e-5)


def test_logits_catch_a_wrong_fold_that_exporter_and_verifier_share(tmp_path, monkeypatch):
    product = rewrite._Product.produce

    def wrong(self, row, column, out):
        product(self, row, column, out)
        out *= 1.01

    monkeypatch.setattr(rewrite._Product, "produce", wrong)
    with pytest.raises(weightcast.VerificationError) as caught:
        weightcast.export(tiny("opt-350m").path, tmp_path / "out", "trtllm", verify=True)
    assert [name for name, status in statuses(caught.value.report).items() if status == "failed"] == ["logits"]
    assert not list(tmp_path.iterdir())


def test_export_verifies_before_it_publishes(tmp_path):
    result = run("export", "opennmt", tiny().path, tmp_path / "m.pt", "--format", "safetensors", "--verify", "--json")
    assert (result.code, result.json["verified"]) == (0, True)


@pytest.mark.parametrize("case", [*FAMILIES, "mistral-window", "llama-llama3", "phi3-longrope"])
def test_transformers_agrees_at_far_positions(case, tmp_path, capfd):
    source = tiny(case).path
    capfd.readouterr()
    step = weightcast.verify(source, source, reference="transformers").steps["logits"]
    assert step.status == "passed"
    assert 0 < step.figures["max_error"] < 5e-4
    assert f"position {CONTEXT - 1}" in step.summary
    assert capfd.readouterr() == ("", "")


def test_transformers_catches_a_fault_in_our_forward_pass(out, monkeypatch):
    monkeypatch.setattr("weightcast.engines.forward.attention.rotate", lambda heads, *_: heads)
    assert weightcast.verify(out).ok
    with pytest.raises(weightcast.VerificationError, match="transformers disagree"):
        weightcast.verify(out, reference="transformers")


def test_transformers_needs_a_source_that_it_can_load(out):
    with pytest.raises(weightcast.InputError, match="Hugging Face folder"):
        weightcast.verify(out, out, reference="transformers")


def test_transformers_is_sent_to_the_same_commit_of_a_hub_model():
    assert transformers_reference._loading_arguments("hf://org/name@12fd") == ("org/name", {"revision": "12fd"})
    assert transformers_reference._loading_arguments("hf://org/name@12fd/a/b")[1] == {
        "revision": "12fd",
        "subfolder": "a/b",
    }
    with pytest.raises(weightcast.InputError, match="local Hugging Face folder"):
        transformers_reference._loading_arguments("s3://bucket/model")


def test_the_manifest_is_replayed_and_flags_override_it(tmp_path):
    import copy

    import peft

    source, out = tiny("llama-llama3"), tmp_path / "out"
    settings = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(copy.deepcopy(source.module), settings).save_pretrained(tmp_path / "lora")
    (tmp_path / "text").mkdir()
    write_tokenizer(tmp_path / "text")
    (tmp_path / "text" / "chat_template.jinja").write_text("{{ messages }}")
    flags = ["--lora", tmp_path / "lora", "--tokenizer", tmp_path / "text", "--drop", "rope-scaling"]
    assert run("export", "hf", source.path, out, *flags, "--set", "rms_norm_eps=0.01").code == 0
    assert run("verify", out, "--reference", "transformers").code == 0
    assert run("verify", out, "--source", source.path).code == 0
    assert "norm.eps is 0.01" in run("verify", out, "--set", "rms_norm_eps=0.02").out
    assert "chat template" in run("verify", out, "--tokenizer", source.path).out
    (out / "weightcast.json").unlink()
    assert "v_proj" in run("verify", out, "--source", source.path).out


def test_a_failure_is_a_table_or_json_and_exit_code_3(out):
    with edit_safetensors(out / "rank1.safetensors") as (tensors, _):
        tensors["lm_head.weight"][0, 0] += 1
    table, result = run("verify", out), run("verify", out, "--json")
    rows = [line.split()[:2] for line in table.out.splitlines() if not line.startswith(" ")]
    assert rows == [
        ["checksums", "FAILED"],
        ["structure", "passed"],
        ["values", "FAILED"],
        ["logits", "reported"],
        ["tokens", "passed"],
    ]
    assert (table.code, result.code, result.json["ok"], result.json["error"]["type"]) == (
        3,
        3,
        False,
        "VerificationError",
    )
    keys = {
        "ok",
        "output",
        "target",
        "source",
        "compared_with",
        "steps",
        "warnings",
        "warning_codes",
        "seconds",
        "error",
    }
    assert result.json.keys() == keys
    assert "head.weight[166, 0]" in result.json["steps"]["values"]["failures"][0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "CRC-32"),
        (lambda data: data[:-1], "was written with"),
        (None, "is missing"),
    ],
)
def test_checksums_alone(out, damage, message, monkeypatch):
    monkeypatch.setattr("weightcast.verification.checksums._PART_BYTES", 100_000)
    report = weightcast.verify(out, checksums_only=True)
    assert list(statuses(report).values()) == ["passed", *["not checked"] * 4]
    file = out / "rank1.safetensors"
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(weightcast.VerificationError, match=f"rank1.safetensors.* {message}") as caught:
        weightcast.verify(out, checksums_only=True)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_without_a_source_the_rest_is_listed_as_not_checked(tmp_path):
    source = shutil.copytree(tiny().path, tmp_path / "source")
    weightcast.export(source, tmp_path / "m.yalm", "yalm")
    shutil.rmtree(source)
    report = weightcast.verify(tmp_path / "m.yalm")
    assert list(statuses(report).values()) == ["passed", "passed", *["not checked"] * 3]
    assert "source=" in report.steps["values"].summary


@pytest.mark.parametrize(("flags", "passes"), [({}, 1), ({"dtype": "fp16"}, 2)])
def test_an_export_that_equals_its_source_is_run_once(flags, passes, tmp_path, monkeypatch):
    weightcast.export(tiny().path, tmp_path / "out", "hf", **flags)
    sessions = Mock(wraps=NumpySession)
    monkeypatch.setattr("weightcast.verification.logits.NumpySession", sessions)
    error = weightcast.verify(tmp_path / "out").steps["logits"].figures["max_error"]
    assert (sessions.call_count, error > 0) == (passes, passes == 2)


def test_nan_is_found_without_a_source(tmp_path):
    out = foreign_copy(tmp_path, "llama", "yalm")
    with edit_safetensors(out) as (tensors, _):
        tensors["model.norm.weight"][3] = float("nan")
    with pytest.raises(weightcast.VerificationError, match=r"model\.norm\.weight.* NaN"):
        weightcast.verify(out)


def test_another_model_is_a_failure_and_not_a_crash(out):
    for other in (tiny("gpt2"), tiny("mixtral"), source_of("tiled"), tiny(seed=1)):
        with pytest.raises(weightcast.VerificationError, match="values"):
            weightcast.verify(out, other.path)


def test_a_model_in_memory_is_a_source(out):
    report = weightcast.verify(out, tiny().module)
    assert (report.source, report.steps["values"].status, report.steps["tokens"].status) == (
        None,
        "passed",
        "not checked",
    )


def test_a_target_without_a_reader_is_not_checked(tmp_path):
    weightcast.export(tiny().path, tmp_path / "m.yalm", "yalm")
    with edit_json(tmp_path / "m.yalm.weightcast.json") as manifest:
        manifest["job"]["target"], manifest["files"][0]["name"] = "plug-in", "m.xyz"
    for file in tmp_path.iterdir():
        file.rename(file.with_name(file.name.replace("yalm", "xyz")))
    assert list(statuses(weightcast.verify(tmp_path / "m.xyz")).values()) == ["passed", *["not checked"] * 4]


def test_what_is_no_export_is_refused(out, tmp_path):
    (tmp_path / "empty").mkdir()
    (out / "weightcast.json").unlink()
    for arguments, message in [
        ([tmp_path / "absent"], "does not exist"),
        ([tmp_path / "empty"], "is not an export"),
        ([out, "--checksums-only"], "has no manifest"),
        ([out, "--source", tmp_path / "absent"], "does not exist"),
    ]:
        result = run("verify", *arguments)
        assert (result.code, result.out) == (2, "")
        assert message in result.err
