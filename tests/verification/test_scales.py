"""Scales of weights, activations and the kv cache that are inverted, misnamed or missing."""

import pytest

import weightcast
from support.folders import edit_tensors
from support.planted import FAULTS, plant, sound_export


@pytest.mark.parametrize(("target", "case", "scheme"), sorted({fault[:3] for fault in FAULTS}))
def test_a_sound_export_passes(target, case, scheme, tmp_path):
    source, _ = sound_export(target, case, scheme, tmp_path)
    assert weightcast.verify(tmp_path, source=source).ok


@pytest.mark.parametrize(("target", "case", "scheme", "module", "scale", "fault"), FAULTS)
def test_a_fault_in_one_scale_fails(target, case, scheme, module, scale, fault, tmp_path):
    source, _ = sound_export(target, case, scheme, tmp_path)
    plant(tmp_path, module, scale, fault)
    with pytest.raises(weightcast.VerificationError, match=r"layers\.1\."):
        weightcast.verify(tmp_path, source=source)


@pytest.mark.parametrize("factor", [1 / 16, 64])
def test_scales_that_are_all_off_fail_by_less_than_one_would(factor, tmp_path):
    source, _ = sound_export("hf", "llama", "fp8-static", tmp_path)
    file = tmp_path / "model.safetensors"
    edit_tensors(file, lambda tensors: [each.mul_(factor) for name, each in tensors.items() if "input_scale" in name])
    with pytest.raises(weightcast.VerificationError, match="The scale of the input"):
        weightcast.verify(tmp_path, source=source)


@pytest.mark.parametrize("fault", ["inverted", "missing"])
def test_a_fault_that_was_kept_from_the_source_is_not_the_export_s(fault, tmp_path):
    sound_export("hf", "llama", "fp8-static", tmp_path / "source")
    plant(tmp_path / "source", "down_proj", "input_scale", fault)
    weightcast.export(tmp_path / "source", tmp_path / "out", "hf", quant="keep")
    assert weightcast.verify(tmp_path / "out").ok
