"""`export hf --quant auto`, as TensorRT-LLM's PyTorch backend computes it."""

import pytest

import weightcast
from oracles import trtllm_source
from support.cli import run
from support.models import IDS
from support.pytorch_backend import Expected, in_blocks
from support.quantized import calibration_file, config_of, tensors_in
from support.trtllm import windows_of


def export_mix(source, out):
    """A tenth smaller than in FP8."""
    options = {"engine": "trtllm", "calibrate": calibration_file(), "rounding": "search"}
    size = weightcast.export(source, out, "hf", quant="fp8-static", dry_run=True, **options).size * 9 // 10
    report = weightcast.export(source, out, "hf", quant="auto", max_size=size, verify=True, **options)
    assert report.size <= size and {"nvfp4", "fp8-static"} <= set(report.choice.values())
    return report


def test_each_module_is_declared_as_it_is_stored(tmp_path):
    report = export_mix(in_blocks("llama"), tmp_path)
    declared, stored = config_of(tmp_path, "hf_quant_config.json")["quantization"], tensors_in(tmp_path)
    algorithms = {"torch.uint8": "NVFP4", "torch.float8_e4m3fn": "FP8"}
    weights = {
        name.removesuffix(".weight"): str(each.dtype) for name, each in stored.items() if name.endswith("weight")
    }
    expected = {module: algorithms[dtype] for module, dtype in weights.items() if dtype in algorithms}
    assert {module: each["quant_algo"] for module, each in declared["quantized_layers"].items()} == expected
    assert declared["quant_algo"] == "MIXED_PRECISION" and report.usage[0].startswith("trtllm-serve")


@trtllm_source.needs_source()
@pytest.mark.parametrize("case", ["llama", "mistral", "qwen2", "qwen3", "gemma3"])
def test_the_backend_computes_a_mix(case, tmp_path):
    export_mix(in_blocks(case), out := tmp_path / "out")
    Expected(out, tmp_path / "floats").assert_met(trtllm_source.pytorch_logits(out, IDS, 1, windows_of(out)), "nvfp4")


def test_the_advice_works(tmp_path):
    command = ["export", "hf", in_blocks("llama"), tmp_path / "out", "--quant", "auto", "--max-size", "1GB"]
    for advice, flags in (("--calibrate", [calibration_file()]), ("--for", ["trtllm"])):
        refusal = run(*command)
        assert refusal.code == 2 and f"Add {advice}" in refusal.err
        command += [advice, *flags]
    assert set(run(*command, "--json").json["choice"].values()) == {"floats"}


def test_a_mixture_is_refused(tmp_path):
    flags = ["--for", "trtllm", "--calibrate", calibration_file(), "--dry-run", "--quant"]
    command = ["export", "hf", in_blocks("mixtral"), tmp_path / "out", *flags]
    refusal = run(*command, "auto", "--max-size", "1GB")
    assert refusal.code == 2 and "Name one scheme" in refusal.err and run(*command, "nvfp4").code == 0
