"""Folders against those that NVIDIA's ModelOpt writes for the same model and the same text."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import weightcast
from oracles import trtllm
from oracles.modelopt_hf import modelopt_folder, modelopt_source
from support.models import IDS
from support.quantized import assert_same_bits, config_of, options_for, tensors_in


def settings(folder):
    """Both declarations, without the name of their producer."""
    side = config_of(folder, "hf_quant_config.json")["quantization"]
    return side, config_of(folder)["quantization_config"] | {"producer": None}


def test_nvfp4s_codes_scales_and_declarations_are_modelopts(tmp_path):
    theirs = modelopt_folder("nvfp4")
    report = weightcast.export(
        modelopt_source().path, tmp_path, "hf", dtype="fp32", rounding="nearest", **options_for("nvfp4")
    )
    assert report.usage[0].startswith("trtllm-serve")
    assert settings(tmp_path) == settings(theirs)
    written, expected = tensors_in(tmp_path), tensors_in(theirs)
    assert written.keys() == expected.keys()
    for name in [name for name in expected if name.endswith("input_scale")]:
        torch.testing.assert_close(written.pop(name), expected.pop(name), rtol=1e-4, atol=0)
    assert_same_bits(written, expected)


def flat(folder):
    return {name: tensor.flatten() for name, tensor in tensors_in(folder).items()}


@pytest.mark.parametrize(("recipe", "scheme"), [("channel", "fp8"), ("tensor", "fp8-static")])
def test_fp8s_codes_and_scales_are_modelopts(recipe, scheme, tmp_path):
    """ModelOpt gives each of the fused matrices a scale of its own, of which the largest is the one that they share."""
    weightcast.export(modelopt_source().path, tmp_path, "hf", dtype="fp32", **options_for(scheme))
    written, expected = flat(tmp_path), flat(modelopt_folder(recipe))
    assert written.keys() == expected.keys()
    for name in [name for name in expected if name.endswith("input_scale")]:
        torch.testing.assert_close(written.pop(name), expected.pop(name), rtol=1e-4, atol=0)
    if scheme == "fp8-static":
        assert settings(tmp_path)[0] == settings(modelopt_folder(recipe))[0]
        scales = [f"model.layers.0.self_attn.{part}_proj.weight_scale" for part in "qkv"]
        assert written[scales[0]] == max(expected[name] for name in scales)
        unfused = [name for name in expected if "o_proj" in name or "down_proj" in name]
        written, expected = ({name: each[name] for name in unfused} for each in (written, expected))
    assert_same_bits(written, expected)


def test_blocks_are_modelopts(tmp_path):
    weightcast.export(modelopt_source().path, tmp_path, "hf", quant="fp8-block", dtype="fp32")
    written = {name.removesuffix("_inv"): tensor for name, tensor in tensors_in(tmp_path).items()}
    expected = tensors_in(modelopt_folder("block"))
    assert_same_bits(written, {name: t[:, 0, :, 0].contiguous() if t.ndim == 4 else t for name, t in expected.items()})


def test_int4_has_modelopts_tensors_and_declaration(tmp_path):
    """TensorRT-LLM reads neither more nor less. Ours has AWQ's factors, all 1, for the fused matrices too."""
    theirs = modelopt_folder("awq")
    weightcast.export(modelopt_source().path, tmp_path, "hf", quant="int4-group", engine="trtllm")
    assert settings(tmp_path)[0] == settings(theirs)[0]
    written = tensors_in(tmp_path)
    for name, tensor in tensors_in(theirs).items():
        assert (written[name].shape, written[name].dtype == torch.uint8) == (tensor.shape, tensor.dtype == torch.uint8)


def test_rows_for_tensorrt_llm_are_modelopts(tmp_path):
    theirs = modelopt_folder("channel")
    weightcast.export(modelopt_source().path, tmp_path, "hf", quant="fp8", engine="trtllm")
    assert settings(tmp_path)[0] == settings(theirs)[0]
    assert {n: t.shape for n, t in tensors_in(tmp_path).items()} == {n: t.shape for n, t in tensors_in(theirs).items()}


def test_awqs_factors_cannot_move_to_another_layout(tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match=r"AWQ's factors for the input of model.layers.0.*none"):
        weightcast.export(modelopt_folder("awq"), tmp_path, "hf", engine="vllm")
    weightcast.export(modelopt_folder("awq"), tmp_path, "hf", engine="vllm", quant="none", verify=True)


@pytest.mark.parametrize("recipe", ["nvfp4", "mixed", "awq"])
def test_it_is_kept_by_default_and_read_as_modelopt_reads_it(recipe, tmp_path):
    source = modelopt_folder(recipe)
    report = weightcast.export(source, tmp_path / "kept", "hf", verify=True)
    assert report.options["quant"] == "keep" and "dequantised" not in report.warning_codes
    assert_same_bits(tensors_in(tmp_path / "kept"), tensors_in(source))
    assert settings(tmp_path / "kept") == settings(source)
    report = weightcast.export(source, tmp_path / "floats", "hf", quant="none", dtype="fp32", verify=True)
    assert "dequantised" in report.warning_codes and not (tmp_path / "floats" / "hf_quant_config.json").exists()
    written = tensors_in(tmp_path / "floats")
    for name, weight in load_file(source / "simulated.safetensors").items():
        assert np.count_nonzero(~np.isclose(written[name], weight, rtol=1e-6, atol=0)) <= 2, name


@pytest.mark.parametrize(("recipe", "algorithm"), [("channel", "FP8_PER_CHANNEL_PER_TOKEN"), ("nvfp4", "NVFP4")])
def test_keep_to_ranks_and_back_loses_no_bit(recipe, algorithm, tmp_path):
    source = modelopt_folder(recipe)
    report = weightcast.export(source, tmp_path / "ranks", "trtllm", quant="keep", tp=8, pp=2, verify=True)
    assert not report.warnings
    assert config_of(tmp_path / "ranks")["quantization"]["quant_algo"] == algorithm
    weightcast.export(tmp_path / "ranks", tmp_path / "back", "hf", quant="keep", verify=True)
    written, expected = ({n: t for n, t in flat(f).items() if "_proj." in n} for f in (tmp_path / "back", source))
    assert_same_bits(written, expected)
    if recipe == "channel":
        weightcast.export(source, tmp_path / "floats", "trtllm", quant="none", dtype="fp32")
        np.testing.assert_allclose(*(trtllm.logits(tmp_path / name, IDS) for name in ("ranks", "floats")), atol=0.02)


@pytest.mark.parametrize(("recipe", "reason"), [("mixed", "mixes fp8.*nvfp4"), ("block", "no layer for fp8-block")])
def test_ranks_refuse_to_keep_what_has_no_layer(recipe, reason, tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match=f"{reason}.*hf.*quant.*none"):
        weightcast.export(modelopt_folder(recipe), tmp_path, "trtllm", quant="keep")


def test_fused_matrices_with_a_scale_each_are_kept_by_rows(tmp_path):
    report = weightcast.export(modelopt_folder("tensor"), tmp_path, "trtllm", quant="keep", tp=2, verify=True)
    assert report.warning_codes == ("run-time-scales-left-out",)
    assert config_of(tmp_path)["quantization"]["quant_algo"] == "FP8_PER_CHANNEL_PER_TOKEN"
