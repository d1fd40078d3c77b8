"""`export hf --quant fp8`, against what ModelOpt writes for the same model."""

import json

import pytest
import torch
from safetensors.torch import load_file

import weightcast
from oracles.modelopt_hf import modelopt_folder, modelopt_source
from support.cli import run
from support.models import tiny


def settings(folder):
    """Both declarations, without the name of their producer."""
    side, config = (json.loads((folder / name).read_text()) for name in ("hf_quant_config.json", "config.json"))
    return side["quantization"], config["quantization_config"] | {"producer": None}


def test_tensors_and_declarations_are_modelopts(tmp_path):
    ours, theirs = tmp_path / "out", modelopt_folder("channel")
    report = weightcast.export(modelopt_source().path, ours, target="hf", quant="fp8")
    assert not report.warnings
    assert report.usage[0].startswith("trtllm-serve")
    assert settings(ours) == settings(theirs)
    written, expected = (load_file(folder / "model.safetensors") for folder in (ours, theirs))
    assert written.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (written[name].dtype, written[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(written[name].view(torch.uint8), tensor.view(torch.uint8)), name


@pytest.mark.parametrize("case", ["llama-tied", "qwen2", "phi3", "gemma3", "mixtral", "qwen3-moe"])
def test_it_verifies_in_shards_and_routers_stay_unquantised(case, tmp_path):
    out = tmp_path / "out"
    report = weightcast.export(tiny(case, dtype="bfloat16").path, out, target="hf", quant="fp8", max_shard_size="300KB")
    assert 0 < weightcast.verify(out).steps["logits"].figures["kl_divergence"] < 0.2
    tensors = {name: tensor for file in out.glob("*.safetensors") for name, tensor in load_file(file).items()}
    plain = {name.removesuffix(".weight") for name, t in tensors.items() if t.ndim == 2 and t.dtype == torch.bfloat16}
    assert plain | {"lm_head"} == set(settings(out)[0]["exclude_modules"])
    routers = [name for name in plain if ".layers." in name]
    assert all(name.endswith(".gate") for name in routers)
    assert bool(routers) == bool(report.warnings) == (case in ("mixtral", "qwen3-moe"))


def test_verify_finds_a_value_that_is_one_step_off(tmp_path):
    out = tmp_path / "out"
    weightcast.export(tiny().path, out, target="hf", quant="fp8")
    (out / "weightcast.json").unlink()
    data = bytearray((out / "model.safetensors").read_bytes())
    data[-1] ^= 1
    (out / "model.safetensors").write_bytes(data)
    with pytest.raises(weightcast.VerificationError, match=r"layers\.2\.mlp\.down_proj"):
        weightcast.verify(out, source=tiny().path)


@pytest.mark.parametrize(
    ("case", "scheme", "reason"),
    [
        ("llama", "nvfp4", "calibration"),
        ("llama", "gptq", "GPU"),
        ("llama", "int8", "fp8"),
        ("gpt2", "fp8", "[in, out]"),
    ],
)
def test_refusals_give_the_reason(case, scheme, reason, tmp_path):
    result = run("export", "hf", tiny(case).path, tmp_path / "out", "--quant", scheme)
    assert result.code == 2
    assert reason in result.err
