"""What verify still shows when an export's inputs are refused, and what it finds without the exporter's help."""

import json
import os
import shutil

import pytest
import torch

import weightcast
from support.exports import edit_safetensors
from support.folders import copied, edit_json
from support.gguf_cases import for_llama_cpp
from support.models import ORIGINAL
from weightcast.canonical import rewrite
from weightcast.exporters.travel import needed
from weightcast.tensors.compose import concat


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda source: os.truncate(source / "model.safetensors", 50_000), "cut short"),
        (lambda source: (source / "config.json").write_text("{"), "config.json"),
        (lambda source: (source / "adapter_config.json").write_text("{}"), "both a model and an adapter"),
        (lambda source: edit_json(source / "config.json", model_type="llamb", architectures=None), "llamb"),
    ],
)
def test_a_recorded_source_that_cannot_be_compared_fails(change, cause, tmp_path):
    source, out = copied(tmp_path), tmp_path / "out"
    sound = shutil.copytree(source, tmp_path / "sound")
    weightcast.export(source, out, "trtllm")
    change(source)
    with pytest.raises(weightcast.VerificationError, match=f"{cause}.*source=.*checksums_only=") as caught:
        weightcast.verify(out)
    statuses = [step.status for step in caught.value.report.steps.values()]
    assert statuses == ["passed", "passed", "failed", "not checked", "not checked"]
    assert weightcast.verify(out, sound).steps["values"].status == "passed"
    assert weightcast.verify(out, checksums_only=True).ok


def test_a_source_that_only_an_earlier_release_modelled_is_not_checked(tmp_path):
    source = copied(tmp_path)
    weightcast.export(source, tmp_path / "out", "trtllm")
    edit_json(source / "config.json", auto_map={"AutoModelForCausalLM": "own.Own"})
    steps = weightcast.verify(tmp_path / "out").steps
    assert [step.status for step in steps.values()] == ["passed"] * 2 + ["not checked"] * 3
    assert "auto_map" in steps["values"].summary
    assert weightcast.verify(tmp_path / "out", overrides={"auto_map": None}).steps["values"].status == "passed"


def test_a_fault_in_a_fold_that_verify_shares_with_the_exporter_shows(tmp_path, monkeypatch):
    source = for_llama_cpp("qwen3", rope_scaling=ORIGINAL | {"rope_type": "yarn", "factor": 8.0})
    monkeypatch.setattr(rewrite, "concat", lambda halves: concat([halves[0].map(lambda gain: gain * 1.02), halves[1]]))
    with pytest.raises(weightcast.VerificationError, match="Folding tensors for this target changes the logits"):
        weightcast.export(source.path, tmp_path / "m.gguf", "gguf", engine="ollama", verify=True)


@pytest.mark.parametrize("lost", ["preprocessor_config.json", "pieces.py"])
def test_a_gap_in_the_rule_for_what_travels_shows(lost, tmp_path, monkeypatch):
    source = copied(tmp_path)
    edit_json(source / "config.json", model_type="nova", auto_map={"AutoModelForCausalLM": "nova.Nova"})
    for name, text in {"preprocessor_config.json": "{}", "nova.py": "from .pieces import A", "pieces.py": ""}.items():
        (source / name).write_text(text)
    monkeypatch.setattr(needed.kinds, "is_other_copy", lambda path: path == lost)
    with pytest.raises(weightcast.VerificationError, match=f"lacks the source's {lost}"):
        weightcast.export(source, tmp_path / "out", "hf", verify=True)


@pytest.mark.parametrize("key", ["tensor_names", "up.weight"])
def test_torchaos_headers_are_compared(key, tmp_path):
    source = copied(tmp_path, quantization_config={"quant_method": "torchao"})
    with edit_safetensors(source / "model.safetensors") as (tensors, metadata):
        tensors["up._weight_qdata"] = torch.ones(4, 4, dtype=torch.int8)
        metadata |= {"tensor_names": json.dumps(["up.weight"]), "up.weight": '{"_type": "Codes"}'}
    weightcast.export(source, tmp_path / "out", "hf", verify=True)
    (tmp_path / "out" / "weightcast.json").unlink()
    with edit_safetensors(tmp_path / "out" / "model.safetensors") as (_, metadata):
        metadata[key] = "[]"
    with pytest.raises(weightcast.VerificationError, match=f"differs from the source's in {key}"):
        weightcast.verify(tmp_path / "out", source)
