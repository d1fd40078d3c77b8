"""Multi-token prediction layers: through GGUF in both directions, and for a fine-tune that has lost them."""

import functools
import json
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from gguf import GGUFReader
from safetensors.torch import load_file

import weightcast
from oracles import llama_cpp, llama_cpp_converter
from support.adapters import adapted
from support.drafts import QWENS, add_draft, count_key
from support.folders import edit_json, edit_tensors
from support.gguf_cases import LATER, for_llama_cpp
from support.models import IDS
from support.tools import converter_script
from weightcast import VerificationError

CASES = (*QWENS, "glm4-moe", "deepseek-v3", "deepseek-v3.2", "glm-5")


@functools.cache
def with_draft(case):
    return add_draft(for_llama_cpp(case).path, case)


def count_in(folder, case):
    return json.loads((folder / "config.json").read_text())[count_key(case)]


def drafts_in(folder, case):
    own = load_file(for_llama_cpp(case).path / "model.safetensors")
    return {name: each for name, each in load_file(folder / "model.safetensors").items() if name not in own}


@pytest.mark.parametrize("case", CASES)
def test_it_goes_to_gguf_and_back(case, tmp_path):
    report = weightcast.export(with_draft(case), tmp_path / "m.gguf", "gguf", verify=True)
    assert "text-model-only" not in report.warning_codes and "draft-mtp" in report.usage[0]
    truth = for_llama_cpp(case).logits()
    if case not in LATER:
        assert np.abs(llama_cpp.logits(tmp_path / "m.gguf", IDS) - truth).max() < 1e-4 * np.abs(truth).max()
    back = weightcast.export(tmp_path / "m.gguf", tmp_path / "back", "hf", verify=True)
    assert "text-model-only" not in back.warning_codes and count_in(tmp_path / "back", case) == 1
    found = load_file(tmp_path / "back" / "model.safetensors")
    if case == "qwen3.5-moe":  # Its family stacks the experts.
        assert "mtp.layers.0.mlp.experts.gate_up_proj" in found
    for name, wanted in drafts_in(with_draft(case), case).items():
        if case != "qwen3.5-moe" or ".experts." not in name:
            np.testing.assert_allclose(found[name], wanted, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("case", CASES if llama_cpp.IS_ANOTHER_BUILD else QWENS[:1])
def test_llama_cpp_drafts_with_it(case, tmp_path):
    """The draft layer is random, so few of its tokens are accepted. Build 9222 drafts only for Qwen 3.5."""
    (usage,) = weightcast.export(with_draft(case), tmp_path / "m.gguf", "gguf").usage
    settings = ("-p", "The quick", "-n", 24, "-t", 1, "-c", 256, "--temp", 0, "--spec-draft-p-min", 0, "--ignore-eos")
    program = (
        ["llama-speculative-simple"]
        if llama_cpp.IS_ANOTHER_BUILD
        else ["llama-cli", "--single-turn", "-v", "--grammar", "root ::= [a-z]+"]
    )
    done = llama_cpp.run(*program, *shlex.split(usage)[1:], *settings)
    assert int(re.search(r"(?:n_drafted|#gen tokens) *= *(\d+)", done.stderr)[1]) > 0


def test_it_equals_the_converters(tmp_path):
    cases = ("qwen3.5", "qwen3.5-moe", "glm4-moe")
    pairs = [path for case in cases for path in (with_draft(case), tmp_path / f"{case}.gguf")]
    subprocess.run([sys.executable, llama_cpp_converter.__file__, converter_script(), *pairs], capture_output=True)
    for case in cases:
        weightcast.export(with_draft(case), tmp_path / "m.gguf", "gguf", force=True)
        ours, theirs = (
            {each.name: each.data for each in GGUFReader(tmp_path / name).tensors}
            for name in ("m.gguf", f"{case}.gguf")
        )
        block = f"blk.{for_llama_cpp(case).module.config.num_hidden_layers}."
        wanted = [name for name in theirs if block in name and not re.search("embed_tokens|shared_head_head", name)]
        assert wanted and {name for name in ours if block in name} == set(wanted)
        for name in wanted:
            np.testing.assert_allclose(ours[name].squeeze(), theirs[name].squeeze(), rtol=1e-5, err_msg=name)
        assert "draft layer" in weightcast.verify(tmp_path / "m.gguf").steps["values"].summary


def test_it_stays_through_an_adapter_and_a_mix_and_is_verified(tmp_path):
    source, out = shutil.copytree(with_draft("qwen3.5"), tmp_path / "source"), tmp_path / "m.gguf"
    adapted("qwen3.5", base=for_llama_cpp("qwen3.5")).save_pretrained(tmp_path / "peft")
    weightcast.export(source, out, "gguf", lora=tmp_path / "peft", quant="q4_0", verify=True)
    types = {each.name.partition("nextn.")[2]: each.tensor_type.name for each in GGUFReader(out).tensors}
    assert types["eh_proj.weight"] == "Q8_0"
    edit_tensors(source / "model.safetensors", lambda tensors: tensors["mtp.pre_fc_norm_hidden.weight"].add_(0.1))
    with pytest.raises(VerificationError, match="hidden_norm does not hold"):
        weightcast.verify(out, source)


@pytest.mark.parametrize("case", ["qwen3.5", "deepseek-v3"])
def test_a_fine_tune_gets_its_bases_or_a_count_of_none(case, tmp_path):
    tuned = shutil.copytree(for_llama_cpp(case, seed=1).path, tmp_path / "tuned")
    edit_json(tuned / "config.json", **{count_key(case): 1})
    alone = weightcast.export(tuned, tmp_path / "alone", "hf")
    assert count_in(tmp_path / "alone", case) == 0 and "config=" in " ".join(alone.notes)
    assert weightcast.verify(tmp_path / "alone").ok
    weightcast.export(tuned, tmp_path / "whole", "hf", config=with_draft(case), verify=True)
    assert count_in(tmp_path / "whole", case) == 1
    assert drafts_in(tmp_path / "whole", case).keys() == drafts_in(with_draft(case), case).keys()
    assert "draft-mtp" in weightcast.export(tuned, tmp_path / "m.gguf", "gguf", config=with_draft(case)).usage[0]


@pytest.mark.parametrize("case", ["qwen3.5", "glm4-moe"])
def test_it_stays_in_floats_in_a_quantised_folder_which_gguf_then_takes(case, tmp_path):
    weightcast.export(with_draft(case), tmp_path / "m.gguf", "gguf")
    weightcast.export(tmp_path / "m.gguf", tmp_path / "fp8", "hf", quant="fp8", dtype="bf16", verify=True)
    found, config = load_file(tmp_path / "fp8" / "model.safetensors"), (tmp_path / "fp8" / "config.json").read_text()
    for name, wanted in drafts_in(with_draft(case), case).items():
        torch.testing.assert_close(found[name].float(), wanted, rtol=2**-8, atol=1e-6)
    assert ("mtp.fc" if case in QWENS else "eh_proj") in config
    assert "draft-mtp" in weightcast.export(tmp_path / "fp8", tmp_path / "again.gguf", "gguf", verify=True).usage[0]


def test_a_quantised_one_is_dequantised(tmp_path):
    source = tmp_path / "fp8"
    weightcast.export(with_draft("qwen3.5"), source, "hf", quant="fp8")
    module = "mtp.layers.0.mlp.up_proj"

    def quantise(tensors):
        tensors[f"{module}.weight"] = (tensors[f"{module}.weight"] * 64).to(torch.float8_e4m3fn)
        tensors[f"{module}.weight_scale"] = torch.full((len(tensors[f"{module}.weight"]), 1), 1 / 64)

    edit_tensors(source / "model.safetensors", quantise)
    weightcast.export(source, tmp_path / "m.gguf", "gguf", dtype="fp32", verify=True)
    found = weightcast.load(tmp_path / "m.gguf").draft.decoder["layers.0.mlp.up.weight"].numpy()
    np.testing.assert_array_equal(found, load_file(source / "model.safetensors")[f"{module}.weight"].float() / 64)
