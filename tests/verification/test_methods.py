"""Exports by each method of rounding: sound ones verify, and those of a faulty packer do not, even with no manifest."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

import weightcast
from oracles import llama_cpp
from support.exports import TILED, source_of
from support.gguf_files import rewritten
from support.models import tiny
from weightcast.quantization import stage
from weightcast.tensors.compose import concat
from weightcast.tensors.tensor import Recoded

TEXT = [f"The {number} foxes jump over {number * 37} lazy dogs, and run home. " * 12 for number in range(6)]
GRIDS = {
    "hf-int4": ("hf", "out", {"quant": "int4-group", "dtype": "bf16"}),
    "hf-nvfp4": ("hf", "out", {"quant": "nvfp4-wo"}),
    "trtllm-int4": ("trtllm", "out", {"quant": "int4-group", "dtype": "fp16", "tp": 2}),
    "yalm-int4": ("yalm", "out.yalm", {"quant": "int4"}),
    "gguf-q4_k_m": ("gguf", "out.gguf", {"quant": "q4_k_m"}),
}


def wrong_zero_point(codes):
    return Recoded(codes, codes.dtype, lambda block: np.minimum(block + 1, block.max()))


def swapped_group(codes):
    return concat([codes[:, 32:64], codes[:, :32], codes[:, 64:]], axis=1)


def shifted_row(codes):
    return codes.take([*range(5), 6, 5, *range(7, codes.rows)])


def one_code(codes):
    return concat([wrong_zero_point(codes[:1]), codes[1:]])


def exported(folder, grid, method, fault=None):
    """The fault is in the codes of the MLP's last matrix, between their rounding and their packing."""
    target, name, options = GRIDS[grid]
    by_method = stage._by_method

    def with_fault(linear, *arguments):
        found = by_method(linear, *arguments)
        return replace(found, codes=fault(found.codes)) if fault and "down" in str(linear.inputs) else found

    data = {"calibrate": TEXT} if method == "gptq" else {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stage, "_by_method", with_fault)
        weightcast.export(source_of("tiled").path, folder / name, target, rounding=method, **data, **options)
    return folder / name


def values_step(out, source=None, **options):
    try:
        return weightcast.verify(out, source or source_of("tiled").path, **options).steps["values"]
    except weightcast.VerificationError as error:
        return error.report.steps["values"]


def remove_manifest(folder):
    next(folder.rglob("*weightcast.json")).unlink()


@pytest.mark.parametrize("fault", [None, wrong_zero_point, swapped_group, shifted_row])
@pytest.mark.parametrize("method", ["nearest", "search", "gptq"])
@pytest.mark.parametrize("grid", GRIDS)
def test_a_faulty_packing_is_told_from_a_sound_one(grid, method, fault, tmp_path):
    out = exported(tmp_path, grid, method, fault)
    steps = [values_step(out)]
    remove_manifest(tmp_path)
    steps.append(values_step(out, rounding=None if method == "nearest" else method))
    for step in steps:
        assert step.status == ("failed" if fault else "passed"), step.failures
        assert all("layers.0.mlp.down" in failure for failure in step.failures)


def test_gptqs_checksum_shows_what_no_bound_can(tmp_path):
    [failure] = values_step(exported(tmp_path, "gguf-q4_k_m", "gptq", one_code)).failures
    assert "does not hold the values that GPTQ chose for layers.0.mlp.down" in failure


def test_gptqs_checksum_survives_a_layout_that_stores_reciprocals(tmp_path):
    """One in six fp32 numbers is not the reciprocal of its reciprocal."""
    source = tiny("llama", num_hidden_layers=4, **TILED).path
    assert weightcast.export(source, tmp_path / "out", "hf", quant="nvfp4-wo", calibrate=TEXT, verify=True).verified


def test_a_failure_without_a_manifest_names_the_flag_for_gptq(tmp_path):
    out = exported(tmp_path, "hf-int4", "gptq")
    remove_manifest(tmp_path)
    assert 'add rounding="gptq"' in values_step(out).failures[0]
    assert "GPTQ" in values_step(out, rounding="gptq").summary


def test_a_manifest_without_a_method_means_nearest(tmp_path):
    out = exported(tmp_path, "hf-int4", "search")
    manifest = out / "weightcast.json"
    manifest.write_text(manifest.read_text().replace('"rounding"', '"unknown"'))
    assert "rounding explains" in values_step(out).failures[0]


@pytest.mark.parametrize("mix", ["Q2_K", "Q3_K_M", "Q5_K_M", "IQ4_XS", "Q4_1"])
def test_each_tensor_of_llama_quantizes_mixes_is_judged(mix, tmp_path):
    weightcast.export(source_of("tiled").path, tmp_path / "floats.gguf", "gguf", dtype="fp32")
    file = llama_cpp.quantize(tmp_path / "floats.gguf", tmp_path / "mix.gguf", mix)
    assert values_step(file).status == "passed"
    tensors = gguf.GGUFReader(file).tensors
    stored = {tensor.name: (tensor.data.copy(), tensor.tensor_type) for tensor in tensors}
    for tensor in tensors:
        if tensor.name.endswith(("attn_v.weight", "ffn_down.weight", "ffn_up.weight", "output.weight")):
            data, size = stored[tensor.name][0], gguf.GGML_QUANT_SIZES[tensor.tensor_type][1]
            data[7, :size] = data[8, :size]
    assert len(values_step(rewritten(file, tmp_path / "wrong.gguf", tensors=stored)).failures) == 5


def test_a_type_whose_grid_is_not_known_leaves_only_its_own_tensors_unchecked(tmp_path):
    weightcast.export(source_of("tiled").path, tmp_path / "floats.gguf", "gguf", dtype="fp32")
    step = values_step(llama_cpp.quantize(tmp_path / "floats.gguf", tmp_path / "mix.gguf", "TQ2_0"))
    assert step.status == "passed"
    assert step.not_checked == ("The values of 7 tensors in TQ2_0, whose grid is not known.",)
