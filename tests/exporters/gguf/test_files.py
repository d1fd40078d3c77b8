"""Types, split files and the rest of what an export has, against llama.cpp's own programs."""

import gguf
import numpy as np
import pytest

import weightcast
from oracles import llama_cpp
from support.cli import run
from support.models import IDS, tiny
from support.sources import plain_adapter, plain_llama
from weightcast.engines.forward import NumpySession

WHOLE_BLOCKS = {"intermediate_size": 288, "num_hidden_layers": 1}


def tensors_of(file):
    return {each.name: (each.tensor_type.name, each.data.tobytes()) for each in gguf.GGUFReader(file).tensors}


def error(logits, truth):
    return np.abs(logits - truth).max() / np.abs(truth).max()


@pytest.mark.parametrize("quant", ["q8_0", "q4_0"])
@pytest.mark.parametrize("case", ["llama", "llama-tied", "mixtral"])
def test_blocks_equal_those_of_llama_quantize(case, quant, tmp_path):
    source = tiny(case, dtype="bfloat16", **WHOLE_BLOCKS).path
    weightcast.export(source, tmp_path / "plain.gguf", "gguf")
    weightcast.export(source, tmp_path / "ours.gguf", "gguf", quant=quant, rounding="nearest", verify=True)
    theirs = llama_cpp.quantize(tmp_path / "plain.gguf", tmp_path / "theirs.gguf", quant)
    assert tensors_of(tmp_path / "ours.gguf") == tensors_of(theirs)
    assert tensors_of(theirs)["blk.0.attn_q.weight"][0] == quant.upper()
    np.testing.assert_array_equal(llama_cpp.logits(tmp_path / "ours.gguf", IDS), llama_cpp.logits(theirs, IDS))


@pytest.mark.parametrize(("dtype", "stored"), [("fp16", "F16"), ("bf16", "BF16")])
def test_matrices_take_the_dtype_and_vectors_stay_fp32(dtype, stored, tmp_path):
    source, out = tiny("qwen2"), tmp_path / "model.gguf"
    weightcast.export(source.path, out, "gguf", dtype=dtype, verify=True)
    kinds = {name: kind for name, (kind, _) in tensors_of(out).items()}
    assert [kinds[f"blk.0.attn_{name}"] for name in ("q.weight", "q.bias", "norm.weight")] == [stored, "F32", "F32"]
    assert error(llama_cpp.logits(out, IDS), source.logits()) < 0.08


def test_rows_that_are_not_whole_blocks_stay_unquantised_and_are_named(tmp_path):
    source, out = tiny("llama"), tmp_path / "model.gguf"
    report = weightcast.export(source.path, out, "gguf", quant="Q8_0", verify=True)
    assert "not whole blocks: blk.0.ffn_down.weight" in report.notes[-1]
    assert error(llama_cpp.logits(out, IDS), source.logits()) < 0.15


def test_a_split_export_is_what_llama_cpp_loads_and_merges(tmp_path):
    source = tiny("llama-llama3")
    weightcast.export(source.path, tmp_path / "whole.gguf", "gguf")
    report = weightcast.export(source.path, tmp_path / "split.gguf", "gguf", max_shard_size="1MB", verify=True)
    assert [file.name for file in report.files] == [f"split-0000{n}-of-00004.gguf" for n in range(1, 5)]
    assert report.output == str(tmp_path / "split-00001-of-00004.gguf")
    assert error(llama_cpp.logits(report.output, IDS), source.logits()) < 3e-5
    llama_cpp.run("llama-gguf-split", "--merge", report.output, tmp_path / "merged.gguf")
    assert tensors_of(tmp_path / "merged.gguf") == tensors_of(tmp_path / "whole.gguf")
    assert weightcast.verify(report.output).ok
    again = weightcast.export(source.path, tmp_path / "split.gguf", "gguf", max_shard_size="1MB", skip_unchanged=True)
    assert again.status == "skipped"


def test_an_adapter_is_merged(tmp_path):
    source, adapter = plain_llama(tmp_path / "source"), plain_adapter(tmp_path / "adapter", 64, 1)
    weightcast.export(source, tmp_path / "model.gguf", "gguf", lora=adapter, dtype="fp32", verify=True)
    merged, plain = (
        NumpySession(weightcast.load(source, lora=each)).feed(IDS, all_logits=True) for each in (adapter, None)
    )
    assert error(llama_cpp.logits(tmp_path / "model.gguf", IDS), merged) < 3e-5 < 1e-2 < error(plain, merged)


def swap_two_rows(file):
    rows = next(each.data for each in file.tensors if each.name == "blk.0.attn_k.weight")
    rows[[0, 1]] = rows[[1, 0]]


def double_a_scale(file):
    next(each.data for each in file.tensors if each.name == "blk.0.attn_v.weight")[3, 1] += 4


def setting(key, value):
    def change(file):
        file.fields[key].parts[-1][0] = value

    return change


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (swap_two_rows, "blk.0.attn_k.weight"),
        (double_a_scale, "blk.0.attn_v.weight"),
        (setting("llama.rope.freq_base", 1e4), "theta"),
        (setting("tokenizer.ggml.eos_token_id", 7), "end token"),
    ],
)
def test_verify_finds_a_wrong_file(damage, named, tmp_path):
    source, out = tiny("llama", dtype="bfloat16", **WHOLE_BLOCKS).path, tmp_path / "model.gguf"
    weightcast.export(source, out, "gguf", quant="q4_0")
    (tmp_path / "model.gguf.weightcast.json").unlink()
    damage(file := gguf.GGUFReader(out, "r+"))
    file.data.flush()
    result = run("verify", out, "--source", source)
    assert result.code == 3 and named in result.out + result.err
