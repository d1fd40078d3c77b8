"""The named mixes give each tensor the type that llama-quantize gives it."""

import re
import subprocess

import gguf
import numpy as np
import pytest

import weightcast
from oracles import llama_cpp
from support.cli import run
from support.gguf_cases import for_llama_cpp
from support.gguf_files import value_of
from support.models import IDS
from weightcast.app.planning import parse_options, plan_export
from weightcast.exporters.gguf import EXPORTER
from weightcast.exporters.gguf.mixes import MIXES
from weightcast.quantization.packing.ggml import Blocks

WIDE = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 256}
NARROW = WIDE | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 32}
MODELS = {
    "deep": (
        "llama",
        NARROW | {"num_hidden_layers": 17, "intermediate_size": 256, "head_dim": 64, "num_attention_heads": 4},
    ),
    "odd rows, tied": ("llama-tied", {"num_hidden_layers": 8, "intermediate_size": 96, "num_key_value_heads": 6}),
    "70B": ("llama", NARROW | {"num_hidden_layers": 80}),
    "eight experts": ("mixtral", WIDE | {"num_hidden_layers": 2, "num_local_experts": 8}),
    "shared experts": ("qwen2-moe", WIDE | {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}),
    "falcon": ("falcon-7b", {"hidden_size": 256, "num_attention_heads": 8, "num_hidden_layers": 16}),
    "hybrid": ("nemotron-h", {"hidden_size": 256, "intermediate_size": 256, "head_dim": 16, "mamba_head_dim": 80}),
}


def their_types(file, mix, *flags):
    """As its dry run lists them."""
    command = [llama_cpp.program("llama-quantize"), "--dry-run", *flags, file, mix]
    printed = subprocess.run(command, capture_output=True, check=True, text=True, errors="replace").stderr
    return {name: kind.upper() for name, kind in re.findall(r"\] (\S+) +- \[.* MiB \((\w*_\w+|mxfp4)\)", printed)}


def our_types(model, mix):
    plan = plan_export(model, EXPORTER, parse_options(EXPORTER, {"quant": mix}), "model.gguf").plan
    return [each.kind.name for each in plan.files[0].segments if isinstance(each, Blocks)]


def types_in(file):
    return {each.name: each.tensor_type.name for each in gguf.GGUFReader(file).tensors}


@pytest.mark.parametrize("name", MODELS)
def test_every_mix_has_the_types_of_llama_quantize(name, tmp_path):
    case, changes = MODELS[name]
    model, plain = weightcast.load(for_llama_cpp(case, dtype="float16", **changes).path), tmp_path / "plain.gguf"
    weightcast.export(model, plain, "gguf")
    order = list(types_in(plain))
    for mix in ("q3_k_s", "q4_k_m") if name == "70B" else MIXES:
        theirs = their_types(plain, mix)
        assert theirs and our_types(model, mix) == [theirs[each] for each in order if each in theirs], mix


@pytest.mark.parametrize("mix", ["Q4_K_M", "q3-k-l", "IQ4_xs", "Q5_K"])
def test_a_mix_runs_in_llama_cpp_and_is_labelled_as_its_own(mix, tmp_path):
    source = for_llama_cpp("llama", dtype="bfloat16", **WIDE | {"intermediate_size": 272, "num_hidden_layers": 2})
    plain, ours = tmp_path / "plain.gguf", tmp_path / "ours.gguf"
    weightcast.export(source.path, plain, "gguf")
    report = weightcast.export(source.path, ours, "gguf", quant=mix)
    theirs = llama_cpp.quantize(plain, tmp_path / "theirs.gguf", mix.replace("-", "_"))
    assert types_in(ours) == types_in(theirs) and types_in(ours)["blk.0.ffn_down.weight"] == "F16"
    assert any("not whole blocks: blk.0.ffn_down.weight" in note for note in report.notes)
    assert value_of(ours, "general.file_type") == value_of(theirs, "general.file_type")
    our_error, their_error = (np.std(llama_cpp.logits(file, IDS) - source.logits()) for file in (ours, theirs))
    assert our_error < 1.1 * their_error


def test_the_labels_are_those_of_the_gguf_package():
    assert all(gguf.LlamaFileType[f"MOSTLY_{name.upper()}"] == mix.file_type for name, mix in MIXES.items())


def test_a_type_that_only_llama_cpp_makes_is_refused_with_its_command(tmp_path):
    refusal = run("export", "gguf", for_llama_cpp("llama").path, tmp_path / "model.gguf", "--quant", "iq2_xs")
    assert refusal.code == 2 and "llama-quantize" in refusal.err and "IQ2_XS" in refusal.err
