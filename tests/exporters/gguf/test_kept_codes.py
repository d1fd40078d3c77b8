"""A source's codes go into a GGUF file unchanged, wherever a block type has their grid."""

import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest

import weightcast
from oracles import llama_cpp, quantizers
from support.cli import run
from support.exports import edit_safetensors
from support.gguf_cases import for_llama_cpp
from support.gguf_files import rewritten, value_of
from support.gpt_oss import with_random_mxfp4_experts
from support.models import IDS
from support.quantized import adapter_for
from weightcast.engines.forward import NumpySession
from weightcast.quantization.algorithms.nearest import nearest
from weightcast.quantization.schemes import NVFP4

DOWN, THEIR_DOWN = "blk.0.ffn_down.weight", "model.layers.0.mlp.down_proj.weight"
WIDE = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 256}
IN_64 = {"intermediate_size": 128, "moe_intermediate_size": 64, "head_dim": 32}


def tensors_of(file):
    return {each.name: (each.tensor_type.name, each.data.tobytes()) for each in gguf.GGUFReader(file).tensors}


def values_of(file, name):
    """By the gguf package."""
    tensor = next(each for each in gguf.GGUFReader(file).tensors if each.name == name)
    return gguf.dequantize(tensor.data, tensor.tensor_type)


def typical_error(file, model):
    """llama.cpp rounds activations to 8 bits, which may send a token to another expert."""
    truth = NumpySession(model).feed(IDS[:8], all_logits=True)
    return np.median(np.abs(llama_cpp.logits(file, IDS[:8]) - truth).max(axis=1)) / np.abs(truth).max()


@pytest.mark.parametrize(
    ("maker", "kind"), [("compressed-int4", "Q4_0"), ("compressed-mxfp4", "MXFP4"), ("compressed-nvfp4", "NVFP4")]
)
def test_codes_are_kept_by_default(maker, kind, tmp_path):
    make, settings = quantizers.MAKERS[maker]
    source, out = tmp_path / "source", tmp_path / "model.gguf"
    expected = make(for_llama_cpp("llama", dtype="float16", **quantizers.SIZES).path, source, **settings)[THEIR_DOWN]
    if kind == "Q4_0":  # As a model of 16 bits has them.
        with edit_safetensors(source / "model.safetensors") as (tensors, _):
            tensors |= {name: each.half() for name, each in tensors.items() if name.endswith("_scale")}
    report = weightcast.export(source, out, "gguf", verify=True)
    scale = values_of(out, "blk.0.ffn_down.scale") if kind == "NVFP4" else 1
    assert tensors_of(out)[DOWN][0] == kind and "dequantised" not in report.warning_codes
    np.testing.assert_allclose(values_of(out, DOWN) * scale, expected, rtol=1e-3 if kind == "Q4_0" else 3e-7)
    assert typical_error(out, weightcast.load(source)) < 0.04
    assert weightcast.verify(out).ok
    for floats in ({"quant": "none"}, {"dtype": "fp16"}):
        report = weightcast.export(source, out, "gguf", force=True, **floats)
        assert tensors_of(out)[DOWN][0] == "F16" and "dequantised" in report.warning_codes


def test_gptq_is_kept_only_if_it_is_symmetric(tmp_path):
    source, out = shutil.copytree(quantizers.made("gptq")[0], tmp_path / "source"), tmp_path / "model.gguf"
    refusal = run("export", "gguf", source, out, "--quant", "keep")
    assert refusal.code == 2 and "--quant none" in refusal.err and "--quant q8_0" in refusal.err
    for flags, kind in (([], "BF16"), (["--quant", "none"], "BF16"), (["--quant", "q8_0"], "Q8_0")):
        assert run("export", "gguf", source, out, "--force", *flags).code == 0 and tensors_of(out)[DOWN][0] == kind
    with edit_safetensors(source / "model.safetensors") as (tensors, _):
        for name in [name for name in tensors if name.endswith("qzeros")]:
            tensors[name][...] = 0x77777777  # Each zero point is stored less one.
    for quant in ("keep", "q4_0", None):
        weightcast.export(source, out, "gguf", quant=quant, force=True, verify=True)
        assert tensors_of(out)[DOWN][0] == "Q4_0"
        np.testing.assert_array_equal(values_of(out, DOWN), weightcast.load(source)["layers.0.mlp.down.weight"].numpy())


@pytest.mark.parametrize(("quant", "attention"), [(None, "BF16"), ("mxfp4_moe", "Q8_0"), ("q4_k_m", "Q5_0")])
def test_gpt_oss_keeps_its_experts(quant, attention, tmp_path):
    source, out = tmp_path / "source", tmp_path / "model.gguf"
    shutil.copytree(for_llama_cpp("gpt-oss", dtype="bfloat16", intermediate_size=96).path, source)
    _, stacks = with_random_mxfp4_experts(source)
    expected = {name: stack.float().numpy().transpose(0, 2, 1) for name, stack in stacks.items()}
    weightcast.export(source, out, "gguf", quant=quant)
    written = tensors_of(out)
    assert [written[f"blk.1.{name}.weight"][0] for name in ("ffn_up_exps", "attn_q")] == ["MXFP4", attention]
    fused, down = (expected[f"model.layers.1.mlp.experts.{name}_proj"] for name in ("gate_up", "down"))
    for name, values in {"gate": fused[:, ::2], "up": fused[:, 1::2], "down": down}.items():
        np.testing.assert_array_equal(values_of(out, f"blk.1.ffn_{name}_exps.weight"), values)
    assert quant or value_of(out, "general.file_type") == gguf.LlamaFileType.MOSTLY_MXFP4_MOE


def in_nvfp4(case, **changes):
    model = weightcast.load(for_llama_cpp(case, **changes).path)
    matrices = [spec.name for spec in model.config.tensors() if spec.is_layer_matrix and spec.shape[1] % 64 == 0]
    rounded = {name: nearest(model[name], NVFP4) for name in matrices}
    return replace(model, tensors={**model.tensors, **rounded}, checkpoint=None)


@pytest.mark.parametrize(
    ("case", "changes", "is_kept"),
    [
        ("qwen3-moe", IN_64, True),
        ("gemma4-moe", IN_64, True),
        ("nemotron-h", {}, True),
        ("llama-biases", IN_64, False),
        ("granite", IN_64, False),
    ],
)
def test_nvfp4_is_kept_where_llama_cpp_applies_its_scales(case, changes, is_kept, tmp_path):
    model, out = in_nvfp4(case, **changes), tmp_path / "model.gguf"
    weightcast.export(model, out, "gguf", verify=True)
    assert ("NVFP4" in {kind for kind, _ in tensors_of(out).values()}) == is_kept
    assert typical_error(out, model) < 0.15
    weightcast.export(out, tmp_path / "again.gguf", "gguf")
    assert tensors_of(tmp_path / "again.gguf") == tensors_of(out)


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("mixtral", WIDE),
        ("phi3", WIDE),
        ("deepseek-v3", {"kv_lora_rank": 64, "qk_nope_head_dim": 32}),
        ("qwen3.5", {"linear_num_key_heads": 4, "linear_num_value_heads": 16}),
    ],
)
def test_a_gguf_file_keeps_every_block(case, changes, tmp_path):
    weightcast.export(for_llama_cpp(case, dtype="float16", **changes).path, tmp_path / "plain.gguf", "gguf")
    theirs = llama_cpp.quantize(tmp_path / "plain.gguf", tmp_path / "theirs.gguf", "Q4_K_M")
    weightcast.export(theirs, tmp_path / "ours.gguf", "gguf", verify=True)
    blocks = {name: each for name, each in tensors_of(theirs).items() if each[0] != "F32"}
    assert blocks.items() <= tensors_of(tmp_path / "ours.gguf").items()


def test_an_adapter_changes_only_the_blocks_that_it_touches(tmp_path):
    plain, out, adapter = tmp_path / "plain.gguf", tmp_path / "ours.gguf", tmp_path / "adapter"
    weightcast.export(for_llama_cpp("llama", dtype="float16", **WIDE).path, plain, "gguf")
    theirs = llama_cpp.quantize(plain, tmp_path / "theirs.gguf", "Q4_K_M")
    ternary = gguf.GGMLQuantizationType.TQ2_0  # A type that weightcast has no grid for.
    ups = {name: (gguf.quantize(values_of(plain, name), ternary), ternary) for name in names_with(plain, "ffn_up")}
    others = {each.name: (each.data, each.tensor_type) for each in gguf.GGUFReader(theirs).tensors}
    base = rewritten(theirs, tmp_path / "base.gguf", tensors=others | ups)
    deltas = adapter_for(adapter, {f"model.layers.0.mlp.{name}_proj": (256, 256) for name in ("down", "up")})
    report = weightcast.export(base, out, "gguf", lora=adapter, quant="keep", verify=True)
    before, after = tensors_of(base), tensors_of(out)
    changed = {name: after[name][0] for name in before if before[name] != after[name]}
    assert changed == {DOWN: before[DOWN][0], "blk.0.ffn_up.weight": "Q8_0"} and "requantised" in report.warning_codes
    assert np.std(values_of(out, DOWN) - values_of(base, DOWN) - deltas[THEIR_DOWN]) < 0.15 * deltas[THEIR_DOWN].std()
    weightcast.export(base, out, "gguf", lora=adapter, force=True)
    assert {kind for kind, _ in tensors_of(out).values()} == {"F16", "F32"}


def names_with(file, part):
    return [name for name in tensors_of(file) if part in name]
