"""`export hf --for ENGINE`: what it writes, prints and refuses, and what an export does without it."""

import fnmatch
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file

import weightcast
from support.cli import run
from support.folders import edit_json, edit_tensors
from support.gguf_cases import for_llama_cpp
from support.kinds import CASES, model_of
from support.models import MORE_CASES, tiny
from support.pytorch_backend import CLASSES
from support.quantized import assert_same_bits, config_of, options_for, tensors_in
from weightcast.exporters.hf import engines
from weightcast.exporters.hf.pytorch_backend import LISTED, UNLISTED
from weightcast.quantization.schemes import offered_by

ENGINES = ("trtllm", "vllm", "sglang", "transformers")
PROGRAMS = {"trtllm": "trtllm-serve", "vllm": "vllm serve", "sglang": "sglang.launch_server"}


@pytest.mark.parametrize("engine", ENGINES)
def test_the_flag_the_keywords_and_the_recipe_key_are_one_option(engine, tmp_path):
    source = model_of("llama").path
    result = run("export", "hf", source, tmp_path / "my model", "--for", engine, "--quant", "int4-group")
    assert PROGRAMS.get(engine, "transformers.pipeline") in result.out and f"'{tmp_path}/my model'" in result.out
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(
        f"source = '{source}'\n[[export]]\ntarget = 'hf'\nout = 'my model'\nquant = 'int4-group'\nfor = '{engine}'"
    )
    assert "up to date" in run("apply", recipe).out
    for keyword in ("engine", "for"):
        options = {keyword: engine, "quant": "int4-group"}
        assert (
            weightcast.export(source, tmp_path / "my model", "hf", skip_unchanged=True, **options).status == "skipped"
        )


def test_a_wrong_engine_is_refused_in_the_callers_words(tmp_path):
    assert "--for must be one of trtllm, vllm" in run("export", "hf", tiny().path, tmp_path, "--for", "ollama").err
    with pytest.raises(weightcast.InputError, match="engine= must be one of trtllm"):
        weightcast.export(tiny().path, tmp_path, "hf", engine="ollama")
    with pytest.raises(weightcast.InputError, match="Give only one"):
        weightcast.export(tiny().path, tmp_path, "hf", engine="vllm", **{"for": "trtllm"})


@pytest.mark.parametrize("case", [*CASES.values(), "gpt2"])
def test_inspect_lists_just_the_schemes_that_an_export_takes(case, tmp_path):
    source = tiny(case).path if case == "gpt2" else model_of(case).path
    listed = weightcast.inspect(source).engines
    for engine in ENGINES:
        taken = []
        for scheme in ("none", *offered_by("hf")):
            try:
                weightcast.export(source, tmp_path, "hf", engine=engine, dry_run=True, **options_for(scheme))
            except weightcast.UnsupportedError:
                continue
            taken.append(scheme)
        assert listed[engine] == tuple(taken), engine


@pytest.mark.parametrize(("case", "in_ollama"), [("llama", True), ("llama4", False)])
def test_inspect_lists_the_mixes_for_the_engines_that_compute_the_gguf(case, in_ollama):
    listed = weightcast.inspect(for_llama_cpp(case).path).engines
    assert {"none", "q4_k_m", "q8_0"} <= set(listed["llama.cpp"])
    assert listed["ollama"] == (listed["llama.cpp"] if in_ollama else ())


@pytest.mark.parametrize("case", [case for case in MORE_CASES if CLASSES[case] not in (*LISTED, *UNLISTED)])
def test_each_family_that_tensorrt_llm_lacks_is_refused(case, tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match="does not list"):
        weightcast.export(tiny(case).path, tmp_path / "out", "hf", engine="trtllm", dry_run=True)


def test_a_class_that_tensorrt_llm_lacks_is_refused_and_never_given_its_command(tmp_path):
    command = ("export", "hf", model_of("olmo2").path, tmp_path / "out")
    refused = run(*command, "--for", "trtllm")
    assert refused.code == 2 and "does not list Olmo2ForCausalLM. Use --for vllm" in refused.err
    granite = run("export", "hf", model_of("granitemoe").path, tmp_path / "out", "--quant", "fp8", "--for", "trtllm")
    assert "does not list GraniteMoeForCausalLM" in granite.err
    report = weightcast.export(model_of("olmo2").path, tmp_path / "out", "hf", **options_for("nvfp4"))
    assert report.usage[0].startswith("vllm serve")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("engine", ["trtllm", "vllm"])
def test_int4_takes_the_largest_group_that_fits_and_scales_in_the_folders_dtype(engine, dtype, tmp_path):
    source = tiny(dtype=dtype, hidden_size=192, intermediate_size=256, head_dim=64).path
    weightcast.export(source, tmp_path, "hf", quant="int4-group", engine=engine, verify=True)
    scales = tensors_in(tmp_path)["model.layers.0.mlp.down_proj.weight_scale"]
    assert scales.shape == (192, 4) and scales.dtype == getattr(torch, config_of(tmp_path)["dtype"]) != torch.float32


def test_groups_of_32_are_not_for_tensorrt_llm(tmp_path):
    command = ("export", "hf", tiny(dtype="bfloat16", hidden_size=96, intermediate_size=160).path, tmp_path / "out")
    refused = run(*command, "--quant", "int4-group", "--for", "trtllm")
    assert refused.code == 2 and "whole blocks of [64, 64]" in refused.err and "Use --quant fp8." in refused.err
    assert run(*command, "--quant", "fp8", "--for", "trtllm").code == 0
    assert run(*command, "--quant", "int4-group", "--force").code == 0
    assert config_of(tmp_path / "out")["quantization_config"]["config_groups"]["group_0"]["weights"]["group_size"] == 32


def test_a_dtype_without_kernels_is_refused_for_the_engine_that_was_named(tmp_path):
    command = ("export", "hf", model_of("llama").path, tmp_path / "out", "--quant", "int4-group", "--for", "trtllm")
    assert "does not compute int4-group in fp32. Use --dtype bf16" in run(*command, "--dtype", "fp32").err
    assert run(*command, "--dtype", "bf16").code == 0


@pytest.mark.parametrize("case", ["granitemoe", "granite4-hybrid", "gemma4-moe"])
def test_stacks_become_modules_for_the_engines_that_load_those(case, tmp_path):
    source = tiny(case, dtype="bfloat16").path if case == "granite4-hybrid" else model_of(case).path
    command = ("export", "hf", source, tmp_path / "out", "--quant", "fp8")
    refused = run(*command)
    assert refused.code == 2 and "add --for vllm or --for sglang" in refused.err
    assert run(*command, "--for", "vllm", "--verify").code == 0
    assert any(name.endswith(".experts.1.up_proj.weight_scale") for name in tensors_in(tmp_path / "out"))
    weightcast.export(tmp_path / "out", tmp_path / "floats", "hf", quant="none", verify=True)
    assert tensors_in(tmp_path / "floats").keys() == tensors_in(source).keys()


@pytest.mark.parametrize("is_transposed", [False, True])
def test_by_name_stacks_become_the_modules_that_the_same_model_has_when_modelled(is_transposed, tmp_path):
    model = model_of("qwen3-moe", moe_intermediate_size=64)
    source = shutil.copytree(model.path, tmp_path / "source")
    tensors = {name: tensor.bfloat16() for name, tensor in model.module.state_dict().items()}
    if is_transposed:
        tensors |= {name: tensor.mT.contiguous() for name, tensor in tensors.items() if tensor.ndim == 3}
    save_file(tensors, source / "model.safetensors")
    edit_json(source / "config.json", model_type="new_model")
    for each, out in ((source, "by name"), (model.path, "modelled")):
        weightcast.export(each, tmp_path / out, "hf", quant="int4-group", engine="vllm", verify=True)
    assert_same_bits(tensors_in(tmp_path / "by name"), tensors_in(tmp_path / "modelled"))


@pytest.mark.parametrize("scheme", ["fp8-static", "nvfp4"])
def test_llama_4s_stacks_stay_whole_and_transposed_for_tensorrt_llm(scheme, tmp_path, monkeypatch):
    """Read as its loader does: an expert's tensors are transposed, and the scalars serve all experts."""
    monkeypatch.setattr(engines, "class_refusal", lambda config: None)  # It has a class only for the model with vision.
    source, name = model_of("llama4").path, "model.layers.1.feed_forward.experts.gate_up_proj"
    weightcast.export(source, tmp_path, "hf", engine="trtllm", rounding="nearest", verify=True, **options_for(scheme))
    written, expected = tensors_in(tmp_path), tensors_in(source)[name].float()
    found, scales = written[name], written[f"{name}_weight_scale"].float()
    if scheme == "nvfp4":
        levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        found = torch.cat([levels, -levels])[torch.stack([found & 15, found >> 4], dim=2).flatten(1, 2).int()]
        scales = scales.repeat_interleave(16, dim=1) * written[f"{name}_weight_scale_2"]
    assert written[f"{name}_input_scale"].shape == ()
    assert (found.float() * scales - expected).norm() < 0.11 * expected.norm()


def test_gpt_oss_gets_its_own_blocks_for_every_engine(tmp_path):
    command = ("export", "hf", model_of("gpt-oss").path, tmp_path / "out", "--quant", "mxfp4")
    assert "every layer or in none" in run(*command, "--quant-exclude", "model.layers.0").err
    assert "This folder is for TensorRT-LLM, vLLM, SGLang and transformers." in run(*command, "--verify").err
    coded = {name.rpartition(".")[2] for name, t in tensors_in(tmp_path / "out").items() if t.dtype == torch.uint8}
    assert coded == {f"{name}_proj_{part}" for name in ("gate_up", "down") for part in ("blocks", "scales")}


def test_transformers_is_not_named_for_experts_in_floats_beside_4_bits(tmp_path):
    options = {"quant": "int4-group", "quant_exclude": "model.layers.0"}
    report = weightcast.export(model_of("mixtral").path, tmp_path, "hf", dry_run=True, **options)
    assert "This folder is for vLLM and SGLang." in report.notes and report.usage[0].startswith("vllm serve")


@pytest.mark.parametrize("engine", ["trtllm", "vllm"])
def test_a_draft_layer_and_a_tower_are_listed_whole(engine, tmp_path):
    source = shutil.copytree(model_of("deepseek-v3").path, tmp_path / "source")

    def add_draft_layer(tensors):
        last = {name: tensor for name, tensor in tensors.items() if ".layers.1." in name}
        tensors.update({name.replace(".layers.1.", ".layers.2."): tensor.clone() for name, tensor in last.items()})

    edit_tensors(source / "model.safetensors", add_draft_layer)
    options = {"quant": "int4-group", "engine": engine, "quant_exclude": "*.experts"}
    weightcast.export(source, tmp_path / "drafting", "hf", **options)
    assert is_ignored(tmp_path / "drafting", "model.layers.2.mtp_block.self_attn.fused_qkv_a_proj")
    assert not is_ignored(tmp_path / "drafting", "model.layers.1.self_attn.o_proj")
    tower = {"model.visual.blocks.0.attn.qkv.weight": torch.ones(64, 64)}
    edit_tensors(source / "model.safetensors", lambda tensors: tensors.update(tower))
    edit_json(source / "config.json", model_type="new_model")
    weightcast.export(source, tmp_path / "seeing", "hf", **options)
    assert is_ignored(tmp_path / "seeing", "visual.blocks.0.attn.qkv_proj")


def is_ignored(folder, module):
    entries = config_of(folder)["quantization_config"]["ignore"]
    if (folder / "hf_quant_config.json").exists():
        return any(fnmatch.fnmatchcase(module, entry) for entry in entries)
    return module in entries or any(re.match(entry[3:], module) for entry in entries if entry.startswith("re:"))


PARAMETERS = {
    "model.layers.0.mlp.output_scale": torch.full((1,), 0.5),
    "model.layers.0.mlp.down_proj.output_scale": torch.linspace(1, 2, 256),
    "model.layers.0.self_attn.q_scale": torch.linspace(1, 2, 128),
    "model.layers.1.self_attn.k_scale": torch.full((1,), 3.0),
}


@pytest.mark.parametrize("quant", ["none", "fp8", "int4-group"])
def test_by_name_a_parameter_that_is_only_named_like_a_scale_stays(quant, tmp_path):
    source = shutil.copytree(model_of("llama").path, tmp_path / "source")
    edit_json(source / "config.json", model_type="new_model")
    edit_tensors(source / "model.safetensors", lambda tensors: tensors.update(PARAMETERS))
    report = weightcast.export(source, tmp_path / "out", "hf", quant=quant, verify=True)
    assert "run-time-scales-left-out" not in report.warning_codes
    weightcast.export(tmp_path / "out", tmp_path / "floats", "hf", quant="none", verify=True)
    for folder in ("out", "floats"):
        written = tensors_in(tmp_path / folder)
        assert all(torch.equal(written[name], tensor) for name, tensor in PARAMETERS.items())


def test_by_name_a_quantisers_scales_go_with_its_codes(tmp_path):
    weightcast.export(model_of("llama").path, tmp_path / "source", "hf", kv_cache="fp8", **options_for("fp8-static"))
    edit_json(tmp_path / "source" / "config.json", model_type="new_model")
    weightcast.export(tmp_path / "source", tmp_path / "out", "hf", quant="none", verify=True)
    assert tensors_in(tmp_path / "out").keys() == tensors_in(model_of("llama").path).keys()


def test_inspect_and_export_agree_that_vllm_loads_other_stacks_than_dbrx_s_in_floats(tmp_path):
    source = shutil.copytree(tiny().path, tmp_path / "source")
    edit_json(source / "config.json", model_type="aria_text")
    stack = {"model.layers.0.mlp.experts.fc1.weight": torch.zeros(2, 32, 64)}
    edit_tensors(source / "model.safetensors", lambda tensors: tensors | stack)
    weightcast.export(source, tmp_path / "out", "hf", engine="vllm", dry_run=True)
    assert "none" in weightcast.inspect(source).engines["vllm"]
