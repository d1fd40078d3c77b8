"""Each flag that a refusal about quantisation names does what it says."""

import shlex
import shutil

import pytest

import weightcast
from oracles.quantizers import made
from support.cli import run
from support.folders import edit_json
from support.models import tiny
from support.quantized import BLOCKS, calibration_file


def declaring(name, declaration):
    def source(folder):
        shutil.copytree(made(name)[0], folder)
        edit_json(folder / "config.json", quantization_config=declaration)
        return folder

    return source


def plain(case="llama", **sizes):
    return lambda folder: tiny(case, dtype="bfloat16", **sizes).path


def gguf(folder):
    return weightcast.export(tiny(**BLOCKS).path, folder.with_suffix(".gguf"), "gguf", quant="q4_0").output


UNDECLARED_BLOCKS = declaring("fp8-blocks", {"quant_method": "fp8"})
BLOCK_SIZE = "--set quantization_config.weight_block_size="


@pytest.mark.parametrize(
    ("source", "refused", "advice", "working"),
    [
        (plain(), "hf --quant nvfp4", "Add --calibrate", "hf --quant nvfp4 --calibrate FILE"),
        (plain("qwen3"), "trtllm --quant nvfp4", "export hf --quant fp8", "hf --quant fp8"),
        (plain(), "hf --calibrate FILE", "a --quant of 4 bits", "hf --calibrate FILE --quant nvfp4"),
        (plain(), "hf --kv-cache fp8", "Use --quant fp8", "hf --kv-cache fp8 --quant fp8"),
        (plain("gpt2"), "hf --quant fp8", "Leave --quant out", "hf"),
        (plain("gpt-oss", intermediate_size=96), "hf --quant fp8", "--quant mxfp4", "hf --quant mxfp4"),
        (plain("phi3", **BLOCKS), "hf --quant fp8-block", "--for vllm", "hf --quant fp8-block --for vllm"),
        (
            plain(intermediate_size=200),
            "hf --quant fp8-block",
            "Use --quant fp8",
            "hf --quant fp8",
        ),
        (lambda folder: made("bnb-nf4")[0], "trtllm --quant keep", "export hf", "hf"),
        (gguf, "hf --quant keep", "--quant none", "hf --quant none"),
        (UNDECLARED_BLOCKS, "trtllm", BLOCK_SIZE, f"trtllm {BLOCK_SIZE}[32,64]"),
        (
            declaring("gptq-3-bit-one-group", None),
            "trtllm",
            "--set quantization_config.quant_method=gptq",
            "trtllm --set quantization_config.quant_method=gptq",
        ),
    ],
)
def test_the_advice_works(source, refused, advice, working, tmp_path):
    path = source(tmp_path / "source")

    def export(line):
        target, *flags = (calibration_file() if word == "FILE" else word for word in shlex.split(line))
        return run("export", target, path, tmp_path / "out", *flags)

    refusal = export(refused)
    assert refusal.code == 2 and advice in refusal.err, refusal.err
    result = export(working)
    assert result.code == 0, result.err
