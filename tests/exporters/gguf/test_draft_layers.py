"""Multi-token prediction layers: through GGUF in both directions, and for a fine-tune that has lost them."""

import json
import os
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
from transformers import AutoConfig

import weightcast
from oracles import llama_cpp, llama_cpp_converter
from support.adapters import adapted
from support.drafts import FORMS, LISTED, QWENS, add_draft, count_key, with_draft, without_draft
from support.folders import edit_json, edit_tensors
from support.gguf_cases import LATER, UNKNOWN, for_llama_cpp
from support.models import IDS
from support.tools import converter_script
from support.with_vision import with_vision
from weightcast import VerificationError

RUN = [case for case in FORMS if case != "exaone-moe"]


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def count_in(folder, case):
    return config_in(folder)[count_key(case)]


def drafts_in(folder, case):
    own = load_file(without_draft(case) / "model.safetensors")
    return {name: each for name, each in load_file(folder / "model.safetensors").items() if name not in own}


@pytest.mark.parametrize("case", FORMS)
def test_they_go_to_gguf_and_back(case, tmp_path):
    report = weightcast.export(with_draft(case), tmp_path / "m.gguf", "gguf", verify=True)
    assert "text-model-only" not in report.warning_codes and ("draft-mtp" in report.usage[0]) == (case in RUN)
    if not (tmp_path / "mtp-m.gguf").exists() and (llama_cpp.IS_ANOTHER_BUILD or case not in (*LATER, *UNKNOWN)):
        truth = for_llama_cpp(case).logits()
        assert np.abs(llama_cpp.logits(tmp_path / "m.gguf", IDS) - truth).max() < 1e-4 * np.abs(truth).max()
    back = weightcast.export(tmp_path / "m.gguf", tmp_path / "back", "hf", verify=True)
    assert "text-model-only" not in back.warning_codes and count_in(tmp_path / "back", case) == FORMS[case].count
    for key in LISTED.get(case, ()):
        assert config_in(tmp_path / "back")[key] == pytest.approx(config_in(with_draft(case))[key])
    found = load_file(tmp_path / "back" / "model.safetensors")
    if case == "qwen3.5-moe":  # Its family stacks the experts.
        assert "mtp.layers.0.mlp.experts.gate_up_proj" in found
    for name, wanted in drafts_in(with_draft(case), case).items():
        if case != "qwen3.5-moe" or ".experts." not in name:
            np.testing.assert_allclose(found[name], wanted, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("case", RUN if llama_cpp.IS_ANOTHER_BUILD else QWENS[:1])
def test_llama_cpp_drafts_with_them(case, tmp_path):
    """They are random, so few of their tokens are accepted. Build 9222 drafts only for Qwen 3.5."""
    (usage,) = weightcast.export(with_draft(case), tmp_path / "m.gguf", "gguf").usage
    settings = ("-p", "The quick", "-n", 24, "-t", 1, "-c", 256, "--temp", 0, "--spec-draft-p-min", 0, "--ignore-eos")
    program = (
        ["llama-speculative-simple"]
        if llama_cpp.IS_ANOTHER_BUILD
        else ["llama-cli", "--single-turn", "-v", "--grammar", "root ::= [a-z]+"]
    )
    logs = (llama_cpp.run(*program, *shlex.split(usage)[1:], *settings).stderr for _ in range(3))
    assert any(re.search(r"(n_drafted|#gen tokens) *= *[1-9]", log) for log in logs)  # It may exit before its log ends.


def test_they_equal_the_converters(tmp_path):
    """That of build 9222 knows three. A later one takes DeepSeek V4 only with its experts in FP4."""
    cases = ["qwen3.5", "qwen3.5-moe", "glm4-moe"]
    if os.environ.get("CONVERT_HF_TO_GGUF"):
        cases += ["glm-4.7-flash", "mellum", "cohere2-moe", "exaone-moe", "mimo-v2", "step-3.7", "nemotron-h-experts"]
        cases += ["qwen4-exp"]
    pairs = [path for case in cases for path in (for_the_converter(case, tmp_path), tmp_path / f"{case}.gguf")]
    subprocess.run([sys.executable, llama_cpp_converter.__file__, converter_script(), *pairs], capture_output=True)
    for case in cases:
        out, theirs = tmp_path / case / "m.gguf", tmp_path / f"{case}.gguf"
        assert theirs.exists(), theirs.with_suffix(".error").read_text()
        weightcast.export(with_draft(case), out, "gguf")
        (keys, tensors), (wanted_keys, wanted) = map(blocks_in, (max(out.parent.glob("*.gguf")), theirs))
        assert wanted and tensors.keys() == wanted.keys(), case
        for name in wanted:
            np.testing.assert_allclose(tensors[name].squeeze(), wanted[name].squeeze(), rtol=1e-5, err_msg=name)
        for key in keys.keys() & wanted_keys.keys():
            assert keys[key] == pytest.approx(wanted_keys[key]), key
        assert "draft layer" in weightcast.verify(out).steps["values"].summary
        read = [[each.tensors.keys() for each in weightcast.load(file).drafts] for file in (out, theirs)]
        assert read[0] == read[1], case


def for_the_converter(case, tmp_path):
    """It takes these only with their makers' keys, which transformers respells if it knows the model type."""
    if case not in ("mimo-v2", "step-3.7", "nemotron-h-experts", "qwen4-exp"):
        return with_draft(case)
    folder = shutil.copytree(with_draft(case), tmp_path / f"{case}-source")
    config = config_in(folder) | {"topk_method": "noaux_tc", "mamba_d_head": 1, "n_shared_experts": 1}
    if case == "mimo-v2":
        del config["rope_parameters"]
    hidden = {"model_type": "unknown", "architectures": config["architectures"], "text_config": config}
    (folder / "config.json").write_text(json.dumps(hidden).replace("indexed_attention", "full_attention"))
    return folder


def blocks_in(file):
    """The keys that count or list blocks, and the tensors of the draft blocks but for copies of the model's."""
    reader = GGUFReader(file)
    architecture = reader.fields["general.architecture"].contents()
    fields = (each for key, each in reader.fields.items() if key.startswith(architecture) and "rope" not in key)
    own = {each.name.partition(".")[2]: each.contents() for each in fields}
    keys = {key: own[key] for key in ("block_count", "nextn_predict_layers")}
    keys |= {key: each for key, each in own.items() if isinstance(each, list) and len(each) == own["block_count"]}
    blocks = tuple(f"blk.{own['block_count'] - back}." for back in range(1, own["nextn_predict_layers"] + 1))
    copies = () if architecture == "step35" else ("embed_tokens.weight", "shared_head_head.weight")
    tensors = (each for each in reader.tensors if each.name.startswith(blocks) and not each.name.endswith(copies))
    found = {each.name: each.data for each in tensors}
    for block in blocks if architecture == "mimo2" else ():  # llama.cpp drafts only with these fused.
        if parts := [found.pop(name) for part in "qkv" if (name := f"{block}attn_{part}.weight") in found]:
            found[f"{block}attn_qkv.weight"] = np.concatenate(parts)
    for name in [name for name in found if "down_inject" in name]:  # llama.cpp takes Qwen 4's fused or apart.
        down, inject = np.split(found.pop(name), [-own["hyper_connection.count"]])
        found |= {name.replace("_inject", ""): down, name.replace("_down", ""): inject}
    if architecture == "nemotron_h_moe":  # The converter reorders the rows of q and k for a rope that it lacks.
        found |= {name: np.sort(found[name], axis=0) for name in found if re.search(r"attn_[qk]\.", name)}
    return keys, found


def test_deepseek_v4s_has_the_embedding_first_its_own_streams_and_a_plain_rope(tmp_path):
    """As in V4 Pro, all of the model's layers have a compressor, so only the config has the base of that rope."""
    kinds = ["compressed_sparse_attention"] * for_llama_cpp("deepseek-v4").module.config.num_hidden_layers
    weightcast.export(for_llama_cpp("deepseek-v4", layer_types=kinds).path, tmp_path / "plain.gguf", "gguf")
    weightcast.export(tmp_path / "plain.gguf", tmp_path / "plain", "hf")
    edit_json(tmp_path / "plain" / "config.json", rope_theta=700.0)
    source = add_draft(tmp_path / "plain", "deepseek-v4")
    weightcast.export(source, tmp_path / "m.gguf", "gguf")
    reader, stored = GGUFReader(tmp_path / "mtp-m.gguf"), load_file(source / "model.safetensors")
    found = {each.name: each.data for each in reader.tensors}
    projection = torch.cat([stored["mtp.0.e_proj.weight"], stored["mtp.0.h_proj.weight"]], dim=1)
    np.testing.assert_array_equal(found[f"blk.{len(kinds)}.nextn.eh_proj.weight"], projection)
    np.testing.assert_array_equal(found["output_hc_fn.weight"], stored["mtp.0.hc_head_fn"])
    assert reader.fields["deepseek4.rope.freq_base"].contents() == 700
    weightcast.export(tmp_path / "m.gguf", tmp_path / "back", "hf")
    assert config_in(tmp_path / "back")["rope_theta"] == 700


def test_deepseek_v4s_keeps_the_codes_of_its_experts(tmp_path):
    """They are published in MXFP4, and its other matrices in FP8."""
    source = shutil.copytree(with_draft("deepseek-v4"), tmp_path / "source")

    def quantise(tensors):
        for name in [name for name in tensors if re.match(r"mtp\.0\.(ffn\.experts\.\d+\.w[13]|[eh]_proj)", name)]:
            rows, columns = tensors[name].shape
            if "experts" in name:
                tensors[name] = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
                blocks = (rows, columns // 32)
            else:
                tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
                blocks = (-(-rows // 128), -(-columns // 128))
            tensors[name.removesuffix("weight") + "scale"] = torch.full(blocks, 1 / 64).to(torch.float8_e8m0fnu)

    edit_tensors(source / "model.safetensors", quantise)
    declared = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    edit_json(source / "config.json", expert_dtype="fp4", quantization_config=declared | {"scale_fmt": "ue8m0"})
    for quant in (None, "q4_k_m"):
        weightcast.export(source, tmp_path / "m.gguf", "gguf", quant=quant, force=True, verify=True)
        tensors = GGUFReader(tmp_path / "mtp-m.gguf").tensors
        assert {each.tensor_type.name for each in tensors if "up_exps" in each.name} == {"MXFP4"}


def test_one_without_the_window_stays_so(tmp_path):
    source = shutil.copytree(with_draft("mellum"), tmp_path / "source")
    edit_json(source / "config.json", mtp_layer_types=["full_attention"])
    weightcast.export(source, tmp_path / "m.gguf", "gguf")
    assert blocks_in(tmp_path / "m.gguf")[0]["attention.sliding_window_pattern"] == [True, False, True, False, False]
    weightcast.export(tmp_path / "m.gguf", tmp_path / "back", "hf")
    assert config_in(tmp_path / "back")["mtp_layer_types"] == ["full_attention"]


@pytest.mark.parametrize(
    ("case", "name", "reason"),
    [
        ("minimax-m3", "model.mtp.layers.0.enorm.weight", "no place for them in a minimax-m3 model"),
        ("qwen3.5", "mtp.norm.weight", "not in the form"),
    ],
)
def test_those_that_are_left_out_are_named_with_the_reason(case, name, reason, tmp_path):
    source = shutil.copytree(for_llama_cpp(case).path, tmp_path / "source")
    edit_tensors(source / "model.safetensors", lambda tensors: tensors.update({name: torch.ones(4)}))
    report = weightcast.export(source, tmp_path / "m.gguf", "gguf")
    assert any(each.code == "text-model-only" and name in each for each in report.warnings)
    assert reason in " ".join(report.notes)


@pytest.mark.parametrize("case", ["deepseek-v4", "step-3.7", "nemotron-h-experts"])
def test_they_stay_through_a_mix_a_cast_and_a_quantised_folder(case, tmp_path):
    weightcast.export(with_draft(case), tmp_path / "m.gguf", "gguf", quant="q4_0", verify=True)
    types = {each.tensor_type.name for each in GGUFReader(tmp_path / "mtp-m.gguf").tensors if "eh_proj" in each.name}
    assert types == {"Q8_0"}
    weightcast.export(tmp_path / "m.gguf", tmp_path / "copy.gguf", "gguf")
    assert blocks_in(tmp_path / "mtp-copy.gguf")[1].keys() == blocks_in(tmp_path / "mtp-m.gguf")[1].keys()
    weightcast.export(with_draft(case), tmp_path / "fp8", "hf", quant="fp8", dtype="bf16", engine="vllm")
    assert "draft-mtp" in weightcast.export(tmp_path / "fp8", tmp_path / "again.gguf", "gguf", verify=True).usage[0]


@pytest.mark.parametrize("case", ["qwen3.5", "deepseek-v3"])
def test_max_size_counts_them(case, tmp_path):
    """The first has its draft layer in the model's file, and the second in a file of its own."""
    size = weightcast.export(
        with_draft(case), tmp_path / "m.gguf", "gguf", quant="q5_0", dtype="bf16", dry_run=True
    ).size
    settings = {"quant": "auto", "max_size": size, "calibrate": ["The quick brown fox jumps over the lazy dog. " * 9]}
    report = weightcast.export(with_draft(case), tmp_path / "m.gguf", "gguf", dtype="bf16", verify=True, **settings)
    assert 0.95 * size < sum(file.stat().st_size for file in tmp_path.glob("*.gguf")) <= size
    assert "draft-mtp" in report.usage[0]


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


@pytest.mark.parametrize("case", ["mimo-v2", "deepseek-v4", "nemotron-h-experts", "qwen4-exp", "step-3.7"])
def test_it_gets_them_though_transformers_saved_other_names_and_keys(case, tmp_path):
    tuned = with_vision(case) if case == "step-3.7" else for_llama_cpp(case)
    report = weightcast.export(tuned.path, tmp_path / "m.gguf", "gguf", config=with_draft(case), modalities="text")
    assert "frozen-from-base" in report.warning_codes and "draft-mtp" in report.usage[0]


def test_without_them_steps_lists_end_with_the_model(tmp_path):
    source = shutil.copytree(without_draft("step-3.7"), tmp_path / "source")
    shutil.copy(with_draft("step-3.7") / "config.json", source)
    weightcast.export(source, tmp_path / "out", "hf", verify=True)
    assert len(AutoConfig.from_pretrained(tmp_path / "out").layer_types) == 3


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
    found = weightcast.load(tmp_path / "m.gguf").drafts[0].decoder["layers.0.mlp.up.weight"].numpy()
    np.testing.assert_array_equal(found, load_file(source / "model.safetensors")[f"{module}.weight"].float() / 64)
