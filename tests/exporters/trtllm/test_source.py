"""Exports, taken through TensorRT-LLM's own Python with the commands that we print."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import weightcast
from oracles import trtllm, trtllm_source
from support.models import IDS, tiny
from support.trtllm import built_logits

pytestmark = trtllm_source.needs_source()
TILED = {"hidden_size": 256, "num_attention_heads": 8, "head_dim": 64, "intermediate_size": 768, "num_hidden_layers": 2}


@pytest.mark.parametrize("case", ["llama-dynamic", "phi3-longrope", "gpt2", "qwen3-moe"])
def test_every_family(case, tmp_path):
    np.testing.assert_allclose(built_logits(tiny(case).path, tmp_path / "out", tp=2), tiny(case).logits(), atol=2e-4)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"quant": "fp8"}, 2e-4),
        ({"quant": "int4-group"}, 0.02),
        ({"quant": "int8-wo"}, 0.3),
        ({"kv_cache": "fp8"}, 2e-4),
    ],
    ids=str,
)
def test_schemes(options, tolerance, tmp_path):
    """The loader rounds the scales of groups to 16 bits, and rounds the weights of int8-wo itself."""
    logits = built_logits(tiny("llama-biases", dtype="float16", **TILED).path, tmp_path / "out", tp=2, **options)
    np.testing.assert_allclose(logits, trtllm.logits(tmp_path / "out", IDS), atol=tolerance)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("transformer.ln_f.weight", None, "Required but not provided"),
        ("transformer.ln_f.bias", np.ones(192, np.float32), "Provided but not required"),
        ("transformer.ln_f.weight", np.ones(96, np.float32), "not the same shape"),
    ],
    ids=["missing", "unused", "misshapen"],
)
def test_a_wrong_tensor_fails_the_build(name, value, message, tmp_path):
    report = weightcast.export(tiny().path, tmp_path / "out", "trtllm")
    tensors = load_file(file := tmp_path / "out/rank0.safetensors") | {name: value}
    save_file({key: each for key, each in tensors.items() if each is not None}, file)
    with pytest.raises(trtllm_source.RejectedError, match=message):
        trtllm_source.build(report.usage[0])
