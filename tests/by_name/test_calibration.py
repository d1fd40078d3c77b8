"""Calibration of a model that is known by name, and of a whole model with vision."""

import json

import pytest
import torch
from safetensors.torch import load_file

import weightcast
from support.folders import copied, edit_json, edit_tensors
from support.models import HIDDEN, tiny
from support.with_vision import with_vision

DATA = {"calibrate": "builtin", "calibrate_tokens": 512}
OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "own.Model"}}


def by_name(case, tmp_path, **keys):
    """A class of its own code makes it so."""
    folder = copied(tmp_path, case)
    (folder / "own.py").write_text("raise SystemExit('the code of a model was run')\n")
    edit_json(folder / "config.json", **OWN_CODE, **keys)
    return folder


def exported(source, out, quant, **options):
    report = weightcast.export(source, out, "hf", quant=quant, verify=True, **DATA | options)
    return report, load_file(out / "model.safetensors")


def unseen_in(report):
    return [warning for warning in report.warnings if warning.code == "matrices-not-calibrated"]


@pytest.mark.parametrize("case", ["llama", "mixtral"])
def test_the_hook_finds_the_ranges_that_the_forward_pass_finds(case, tmp_path):
    report, found = exported(by_name(case, tmp_path), tmp_path / "by name", "fp8-static")
    _, expected = exported(tiny(case).path, tmp_path / "modelled", "fp8-static")
    scales = [name for name in expected if name.endswith("input_scale")]
    assert report.depth == "by name" and not unseen_in(report) and scales
    for name in scales:
        torch.testing.assert_close(found[name], expected[name], rtol=1e-3, atol=0)


def test_the_data_guides_the_search_as_it_does_in_a_modelled_family(tmp_path):
    source, name = by_name("llama", tmp_path), "model.layers.1.mlp.down_proj.weight"
    _, found = exported(source, tmp_path / "by name", "nvfp4")
    _, expected = exported(tiny().path, tmp_path / "modelled", "nvfp4", rounding="search")
    _, nearest = exported(source, tmp_path / "nearest", "nvfp4", rounding="nearest")
    assert (found[name] == expected[name]).float().mean() > 0.99 > (found[name] == nearest[name]).float().mean()
    assert json.loads((tmp_path / "by name/weightcast.json").read_text())["job"]["options"]["rounding"] == "search"


def test_a_matrix_that_no_hook_saw_is_named(tmp_path):
    source, name = by_name("llama", tmp_path), "model.draft.0.proj.weight"
    edit_tensors(source / "model.safetensors", lambda tensors: tensors.update({name: torch.randn(64, HIDDEN)}))
    [warning] = unseen_in(exported(source, tmp_path / "out", "fp8-static")[0])
    assert f"1 matrices: {name}" in warning
    assert not unseen_in(exported(source, tmp_path / "excluded", "fp8-static", quant_exclude=["*.draft.*"])[0])


def test_a_model_that_only_its_own_code_runs_is_refused(tmp_path):
    source = by_name("llama", tmp_path, model_type="new_model")
    with pytest.raises(weightcast.UnsupportedError, match=r"its own code is never run.*such as fp8"):
        exported(source, tmp_path / "out", "nvfp4")
    weightcast.export(source, tmp_path / "out", "hf", quant="fp8")


def test_a_quantised_model_is_calibrated_once_it_is_dequantised(tmp_path):
    weightcast.export(by_name("llama", tmp_path), tmp_path / "fp8", "hf", quant="fp8")
    with pytest.raises(weightcast.UnsupportedError, match='quant="none" first'):
        exported(tmp_path / "fp8", tmp_path / "out", "nvfp4")
    weightcast.export(tmp_path / "fp8", tmp_path / "floats", "hf", quant="none")
    assert exported(tmp_path / "floats", tmp_path / "out", "nvfp4")[0].depth == "by name"


def test_a_tower_stays_in_floats_beside_its_calibrated_language_model(tmp_path):
    source = with_vision("qwen3-vl").path
    _, found = exported(source, tmp_path / "out", "nvfp4")
    tower = {name: each for name, each in load_file(source / "model.safetensors").items() if "visual" in name}
    assert tower and {name for name in found if "visual" in name} == tower.keys()
    assert all(torch.equal(found[name], each.to(found[name].dtype)) for name, each in tower.items())
    assert sum(name.endswith(("input_scale", "input_global_scale")) for name in found) == 3 * 7


def test_the_refusal_of_a_mix_names_a_scheme_that_can_be_calibrated(tmp_path):
    source = by_name("llama", tmp_path)
    with pytest.raises(weightcast.UnsupportedError, match=r"nvfp4.*in transformers"):
        exported(source, tmp_path / "out", "auto", max_size="1GB", engine="trtllm")
    report, _ = exported(source, tmp_path / "out", "nvfp4", kv_cache="fp8")
    [warning] = (each for each in report.warnings if each.code == "kv-cache-not-calibrated")
    assert "measures it" not in warning
