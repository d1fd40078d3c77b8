"""Quantised exports against transformers running the same model, rounded by torch before any split."""

import copy
import json

import numpy as np
import pytest
import torch

import weightcast
from oracles import trtllm
from support.cli import run
from support.models import IDS, reference_logits, tiny

SIZES = {"hidden_size": 256, "num_attention_heads": 8, "head_dim": 64, "intermediate_size": 768, "num_hidden_layers": 2}
"""Groups of 128 fit up to tp 2 and groups of 64 up to tp 4, where the 2 kv heads are copied."""


def to_fp8(weight):
    scale = weight.abs().amax(1, keepdim=True) / 448
    return (weight / scale).to(torch.float8_e4m3fn).float() * scale


def to_int4(weight, group):
    groups = weight.reshape(-1, group)
    scale = groups.abs().amax(1, keepdim=True) / 7
    return ((groups / scale).round() * scale).reshape(weight.shape)


def rounded_logits(model, rounding):
    module = copy.deepcopy(model.module)
    for name, parameter in module.named_parameters():
        if ".layers." in name and parameter.ndim >= 2 and not name.endswith("mlp.gate.weight"):
            parameter.data = rounding(parameter.data)
    return reference_logits(module, IDS)


def quantization_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization"]


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 2), (4, 1)])
def test_fp8_scales_follow_their_rows(tp, pp, tmp_path):
    model = tiny("llama-biases", dtype="float16", **SIZES)
    weightcast.export(model.path, tmp_path, "trtllm", tp=tp, pp=pp, quant="fp8")
    np.testing.assert_allclose(trtllm.logits(tmp_path, IDS), rounded_logits(model, to_fp8), atol=2e-4)


@pytest.mark.parametrize(
    ("case", "tp", "group"), [("llama-biases", 1, 128), ("llama-biases", 4, 64), ("qwen3", 2, 128), ("phi3", 2, 128)]
)
def test_int4_scales_follow_their_rows_and_columns(case, tp, group, tmp_path):
    sizes = SIZES | {"head_dim": 32, "num_key_value_heads": 4} if case == "phi3" else SIZES
    model = tiny(case, dtype="float16", **sizes)
    report = weightcast.export(model.path, tmp_path, "trtllm", tp=tp, quant="int4-group", rounding="nearest")
    expected = rounded_logits(model, lambda weight: to_int4(weight, group))
    np.testing.assert_allclose(trtllm.logits(tmp_path, IDS), expected, atol=2e-4)
    assert not report.warnings


@pytest.mark.parametrize("options", [{"tp": 2}, {"tp": 2, "moe_ep": 2}], ids=str)
def test_int4_for_experts(options, tmp_path):
    model = tiny("mixtral", dtype="float16", **SIZES)
    weightcast.export(model.path, tmp_path, "trtllm", quant="int4-group", rounding="nearest", verify=True, **options)
    expected = rounded_logits(model, lambda weight: to_int4(weight, 128))
    np.testing.assert_allclose(trtllm.logits(tmp_path, IDS), expected, atol=2e-4)


@pytest.mark.parametrize(("scheme", "algorithm"), [("int8-wo", "W8A16"), ("int4-wo", "W4A16")])
def test_weight_only_schemes_leave_the_rounding_to_the_builder(scheme, algorithm, tmp_path):
    source = tiny("llama-biases", dtype="float16", **SIZES).path
    weightcast.export(source, tmp_path / "plain", "trtllm", tp=2)
    report = weightcast.export(source, tmp_path / "out", "trtllm", tp=2, quant=scheme)
    assert quantization_of(tmp_path / "out") == {"quant_algo": algorithm, "kv_cache_quant_algo": None}
    assert len({(tmp_path / name / "rank1.safetensors").read_bytes() for name in ("plain", "out")}) == 1
    assert any("trtllm-build quantises them" in note for note in report.notes)


def test_fp8_kv_cache(tmp_path):
    model = tiny("qwen2", dtype="float16")
    report = weightcast.export(model.path, tmp_path, "trtllm", tp=2, pp=2, kv_cache="fp8")
    assert quantization_of(tmp_path) == {"quant_algo": None, "kv_cache_quant_algo": "FP8"}
    np.testing.assert_allclose(trtllm.logits(tmp_path, IDS), model.logits(), atol=2e-4)
    assert "not calibrated" in report.warnings[0]


def test_an_fp32_source_becomes_fp16(tmp_path):
    assert weightcast.export(tiny().path, tmp_path, "trtllm", quant="fp8").options["dtype"] == "fp16"


def test_misaligned_splits_name_the_tp_values_that_work(tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match=r"hidden size \(256\).* 64 x 8 .* work: 1, 2, 4\.$"):
        weightcast.export(
            tiny("llama-biases", dtype="float16", **SIZES).path, tmp_path, "trtllm", tp=8, quant="int8-wo"
        )


@pytest.mark.parametrize(
    ("case", "flags", "message"),
    [
        ("llama", "--quant int4-wo", "mlp.fc and mlp.proj (272) to be a multiple of 64"),
        ("llama", "--quant int4-group", "No --tp value works"),
        ("llama", "--quant fp8 --dtype fp32", "--dtype fp16 or bf16"),
        ("llama", "--quant int4_awq", "--quant keep"),
        ("llama", "--quant nvfp4", "Add --calibrate"),
        ("llama", "--kv-cache int8", "must be fp8"),
        ("llama", "--quant int3", "fp8, fp8-static, nvfp4, int4-group, int8-wo, int4-wo"),
        ("qwen3", "--quant fp8", "in Qwen3ForCausalLM"),
        ("mixtral", "--quant fp8", "in MixtralForCausalLM"),
    ],
)
def test_refusals(case, flags, message, tmp_path):
    result = run("export", "trtllm", tiny(case).path, tmp_path / "out", *flags.split())
    assert result.code == 2 and message in result.err and not any(tmp_path.iterdir())
