"""`--quant keep --for ENGINE`: codes move to the engine's layout with the same values, or the export is refused."""

import shutil

import numpy as np
import pytest
import torch

import weightcast
from oracles import quantizers, with_quantizers
from support.cli import run
from support.folders import edit_json, edit_tensors
from support.kinds import model_of
from support.models import IDS, tiny
from support.quantized import BLOCKS, adapter_for, assert_same_bits, config_of, options_for, tensors_in

DOWN = "model.layers.1.mlp.down_proj"


def symmetric_gptq(folder, case="llama", dtype="float16", **settings):
    """Returns the weights that were packed."""
    return quantizers.gptq(tiny(case, dtype=dtype, **BLOCKS).path, folder, writer="gptqmodel", sym=True, **settings)


def as_tensorrt_llm_reads(folder, module):
    """By the layout's description: a byte has two rows, the even one low, in two's complement."""
    tensors = tensors_in(folder)
    pairs = tensors[f"{module}.weight"].int()
    codes = (torch.stack([pairs & 15, pairs >> 4], dim=1).flatten(0, 1) ^ 8) - 8
    group = config_of(folder, "hf_quant_config.json")["quantization"]["group_size"]
    held = tensors[f"{module}.weight_scale"].to(getattr(torch, config_of(folder)["dtype"])).float()
    return (codes * held.repeat_interleave(group, dim=1) * tensors[f"{module}.pre_quant_scale"]).numpy()


@pytest.mark.parametrize("group_size", [64, 128, 256, -1])
def test_symmetric_gptq_moves_to_tensorrt_llm(group_size, tmp_path):
    expected = symmetric_gptq(tmp_path / "source", group_size=group_size)
    report = weightcast.export(tmp_path / "source", tmp_path / "out", "hf", engine="trtllm", verify=True)
    assert report.options["quant"] == "keep" and not report.warnings and report.usage[0].startswith("trtllm-serve")
    for name, weight in expected.items():
        np.testing.assert_array_equal(as_tensorrt_llm_reads(tmp_path / "out", name.removesuffix(".weight")), weight)


@pytest.mark.parametrize("scheme", ["int4-group", "fp8", "fp8-static"])
def test_codes_go_to_tensorrt_llm_and_back_bit_for_bit(scheme, tmp_path):
    first, moved, back = (tmp_path / name for name in ("first", "moved", "back"))
    weightcast.export(model_of("llama").path, first, "hf", engine="transformers", **options_for(scheme))
    weightcast.export(first, moved, "hf", quant="keep", engine="trtllm", verify=True)
    assert config_of(moved)["quantization_config"]["quant_method"] == "modelopt"
    weightcast.export(moved, back, "hf", quant="keep", engine="transformers", verify=True)
    assert_same_bits(tensors_in(back), tensors_in(first))
    assert config_of(back) == config_of(first) and not (back / "hf_quant_config.json").exists()


def test_a_layout_that_the_engine_loads_is_copied(tmp_path):
    symmetric_gptq(tmp_path / "source")
    weightcast.export(tmp_path / "source", tmp_path / "out", "hf", engine="vllm", verify=True)
    assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "source"))


def test_by_name_they_move_too_and_verify_finds_one_changed_code(tmp_path):
    expected = symmetric_gptq(tmp_path / "source")
    edit_json(tmp_path / "source" / "config.json", model_type="new_model")
    report = weightcast.export(tmp_path / "source", tmp_path / "out", "hf", engine="trtllm", verify=True)
    assert report.depth == "by name"
    np.testing.assert_array_equal(as_tensorrt_llm_reads(tmp_path / "out", DOWN), expected[f"{DOWN}.weight"])
    edit_tensors(
        tmp_path / "out" / "model.safetensors", lambda tensors: tensors[f"{DOWN}.weight"][3, 5].bitwise_xor_(1)
    )
    with pytest.raises(weightcast.VerificationError) as caught:
        weightcast.verify(tmp_path / "out", tmp_path / "source")
    assert DOWN in str(caught.value.report.steps["values"])


def test_fp8_matrices_that_are_fused_and_differ_in_scale_get_one_for_each_row(tmp_path):
    expected = quantizers.compressed_tensors(model_of("llama").path, tmp_path / "source", strategy="tensor")
    weightcast.export(tmp_path / "source", tmp_path / "out", "hf", engine="trtllm", verify=True)
    assert config_of(tmp_path / "out")["quantization_config"]["quant_algo"] == "FP8_PER_CHANNEL_PER_TOKEN"
    written = tensors_in(tmp_path / "out")
    for name, weight in expected.items():
        np.testing.assert_array_equal(written[name].float() * written[f"{name}_scale"][:, None], weight)


def test_nvfp4_with_calibrated_inputs_moves_to_tensorrt_llm(tmp_path):
    weightcast.export(model_of("llama").path, tmp_path / "source", "hf", engine="transformers", **options_for("nvfp4"))
    weightcast.export(tmp_path / "source", tmp_path / "out", "hf", engine="trtllm", verify=True)
    source, written = tensors_in(tmp_path / "source"), tensors_in(tmp_path / "out")
    assert torch.equal(written[f"{DOWN}.weight"], source[f"{DOWN}.weight_packed"])
    assert written[f"{DOWN}.weight_scale_2"] == 1 / source[f"{DOWN}.weight_global_scale"]
    assert written[f"{DOWN}.input_scale"] == 1 / source[f"{DOWN}.input_global_scale"]


def with_one_zero_point(folder):
    symmetric_gptq(folder)
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors[f"{DOWN}.qzeros"][-1, -1].add_(1))


def made(name):
    return lambda folder: shutil.copytree(quantizers.made(name)[0], folder)


@pytest.mark.parametrize(
    ("source", "reason", "way_out"),
    [
        (with_one_zero_point, f"{DOWN}.weight is not symmetric", "--quant none"),
        (lambda folder: symmetric_gptq(folder, desc_act=True), "desc_act", "--quant none"),
        (lambda folder: symmetric_gptq(folder, group_size=32), "groups of 32", "--quant none"),
        (lambda folder: symmetric_gptq(folder, dtype="bfloat16"), "round the fp16 scales", "--dtype fp16"),
        (lambda folder: symmetric_gptq(folder, "mixtral"), "experts in int4", "--quant none"),
        (lambda folder: symmetric_gptq(folder, "phi3"), "Phi-3", "--quant none"),
        (made("gptq-8-bit"), "no layer for int8", "--quant none"),
        (made("compressed-mxfp4"), "no layer for mxfp4", "--quant none"),
        (made("bnb-nf4"), "no layer for the codes", "--quant none"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_change_a_value_is_refused_by_name(source, reason, way_out, tmp_path):
    source(tmp_path / "source")
    command = ("export", "hf", tmp_path / "source", tmp_path / "out", "--for", "trtllm")
    refused = run(*command)
    assert refused.code == 2 and reason in refused.err and way_out in refused.err, refused.err
    assert not (tmp_path / "out").exists()
    assert run(*command, *way_out.split(), "--verify").code == 0


def test_an_adapter_that_changes_codes_is_refused_and_a_scheme_rounds_it(tmp_path):
    symmetric_gptq(tmp_path / "source")
    adapter_for(tmp_path / "lora", {DOWN: (256, 512)})
    options = {"lora": tmp_path / "lora", "engine": "trtllm"}
    with pytest.raises(weightcast.UnsupportedError, match="the adapter changes"):
        weightcast.export(tmp_path / "source", tmp_path / "out", "hf", quant="keep", **options)
    weightcast.export(tmp_path / "source", tmp_path / "out", "hf", quant="int4-group", verify=True, **options)
    weightcast.export(tmp_path / "out", tmp_path / "again", "hf", quant="keep", verify=True, **options)


def test_ranks_move_to_a_folder_that_transformers_computes(tmp_path):
    weightcast.export(model_of("llama").path, tmp_path / "ranks", "trtllm", quant="int4-group", tp=2)
    weightcast.export(tmp_path / "ranks", tmp_path / "out", "hf", engine="transformers", verify=True)
    weightcast.export(tmp_path / "ranks", tmp_path / "floats", "hf", quant="none", dtype="fp32")
    found, expected = (with_quantizers.logits(tmp_path / name, IDS) for name in ("out", "floats"))
    assert np.abs(found - expected).max() < 0.05 * expected.std()
