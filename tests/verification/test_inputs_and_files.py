"""What verify still shows when an export's inputs are refused, and what it finds without the exporter's help."""

import json

import pytest
import torch

import weightcast
from support.exports import edit_safetensors
from support.folders import copied, edit_json
from weightcast.exporters.travel import needed


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda source: (source / "adapter_config.json").write_text("{}"), "both a model and an adapter"),
        (lambda source: edit_json(source / "config.json", auto_map={"AutoModelForCausalLM": "own.Own"}), "auto_map"),
    ],
)
def test_checksums_and_structure_are_verified_if_the_inputs_are_now_refused(change, cause, tmp_path):
    source = copied(tmp_path)
    weightcast.export(source, tmp_path / "out", "trtllm")
    change(source)
    steps = weightcast.verify(tmp_path / "out").steps
    assert [step.status for step in steps.values()] == ["passed"] * 2 + ["not checked"] * 3
    assert "is now refused" in steps["values"].summary and cause in steps["values"].summary
    with pytest.raises(weightcast.VerificationError):
        weightcast.verify(tmp_path / "out", strict=True)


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
