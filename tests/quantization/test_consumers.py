"""What `--quant` writes, as transformers and TensorRT-LLM load it, and what it refuses because they would not."""

import fnmatch
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import weightcast
from oracles import trtllm_source, with_quantizers
from support.cli import run
from support.folders import edit_json, edit_tensors
from support.kinds import SIZES, model_of
from support.models import IDS, tiny
from support.quantized import config_of, options_for, tensors_in

NO_EXPERTS = {"quant_exclude": "*.experts"}


def exported(case, scheme, folder, **options):
    weightcast.export(model_of(case).path, folder, "hf", **options_for(scheme), **options)
    return folder


def assert_transformers_computes(folder, model):
    """Rounding moves these random models' logits by up to half their spread, and codes without scales by all of it."""
    error = with_quantizers.logits(folder, IDS) - model.logits()
    assert np.sqrt(np.mean(error**2)) < 0.55 * model.logits().std()


def codes_in(folder):
    return {name for name, tensor in tensors_in(folder).items() if tensor.element_size() == 1}


@pytest.mark.parametrize(
    ("case", "scheme", "options"),
    [
        ("llama-tied", "fp8-static", {}),
        ("llama-tied", "int4-group", {"kv_cache": "fp8", "quant_exclude": "*.self_attn"}),
        ("llama-tied", "fp8-static", {"kv_cache": "fp8"}),
        *((case, "fp8", {"kv_cache": "fp8"}) for case in ("llama-tied", "phi3", "qwen3-next")),
        ("deepseek-v3", "fp8-static", {"kv_cache": "fp8"}),
        ("mixtral", "fp8", NO_EXPERTS),
        ("llama4", "fp8", NO_EXPERTS),
        ("phimoe", "fp8", {}),
        ("mixtral", "fp8-block", NO_EXPERTS),
    ],
    ids=str,
)
def test_transformers_applies_the_scales(case, scheme, options, tmp_path):
    assert_transformers_computes(exported(case, scheme, tmp_path, **options), model_of(case))


@pytest.mark.parametrize("scheme", ["fp8", "fp8-static"])
def test_llama_4s_experts_are_rounded_as_its_makers_store_them(scheme, tmp_path):
    exported("llama4", scheme, tmp_path, verify=True)
    assert "model.layers.1.feed_forward.experts.0.up_proj.weight" in codes_in(tmp_path)
    assert_transformers_computes(tmp_path, model_of("llama4"))


def test_transformers_stops_at_nvfp4(tmp_path):
    with pytest.raises(with_quantizers.RejectedError, match="mismatched"):
        with_quantizers.logits(exported("llama-tied", "nvfp4", tmp_path), IDS)


@pytest.mark.parametrize("case", ["llama-tied", "mixtral"])
def test_fused_matrices_share_one_scale(case, tmp_path):
    tensors = tensors_in(exported(case, "fp8-static", tmp_path))
    pairs = [("q_proj", "k_proj"), ("q_proj", "v_proj"), ("gate_proj", "up_proj"), (".w1", ".w3")]
    shared = [(n, n.replace(one, other)) for one, other in pairs for n in tensors if f"{one}.weight_scale" in n]
    assert len(shared) >= 6 and all(tensors[one] == tensors[other] for one, other in shared)


@pytest.mark.parametrize(
    ("sizes", "floats"),
    [({"head_dim": 32, "num_attention_heads": 8}, "qkv"), ({"head_dim": 96}, "qkvo")],
    ids=["narrow keys", "partial heads"],
)
def test_matrices_with_partial_blocks_stay_in_floats_with_those_fused_to_them(sizes, floats, tmp_path):
    model = tiny(dtype="bfloat16", **SIZES | sizes)
    report = weightcast.export(model.path, tmp_path, "hf", quant="fp8-block", verify=True)
    assert not report.warnings and any("stay in floats" in note and "q_proj" in note for note in report.notes)
    coded = {part for part in "qkvo" if f"model.layers.0.self_attn.{part}_proj.weight" in codes_in(tmp_path)}
    assert coded == set("qkvo") - set(floats)
    assert_transformers_computes(tmp_path, model)


@pytest.mark.parametrize(
    ("case", "sizes", "reason"),
    [
        ("llama", {}, "whole blocks"),
        ("qwen3-moe", SIZES | {"moe_intermediate_size": 192}, "192"),
    ],
)
def test_blocks_that_would_be_misread_are_refused_and_rows_work(case, sizes, reason, tmp_path):
    model = tiny(case, dtype="bfloat16", **sizes)
    result = run("export", "hf", model.path, tmp_path / "out", "--quant", "fp8-block")
    assert result.code == 2 and reason in result.err and "Use --quant fp8" in result.err
    assert run("export", "hf", model.path, tmp_path / "out", "--quant", "fp8").code == 0
    assert_transformers_computes(tmp_path / "out", model)


@pytest.mark.parametrize(
    ("case", "scheme"),
    [("gpt-oss", "fp8-block"), ("llama4", "fp8-block"), ("dbrx", "fp8")],
)
def test_stacked_experts_are_refused_until_they_are_excluded(case, scheme, tmp_path):
    model = tiny(case, dtype="bfloat16") if case == "dbrx" else model_of(case)
    command = ("export", "hf", model.path, tmp_path / "out", "--quant", scheme)
    result = run(*command)
    assert result.code == 2 and "--quant-exclude '*.experts'" in result.err
    assert run(*command, "--quant-exclude", "*.experts", "--verify").code == 0
    assert_transformers_computes(tmp_path / "out", model)


def test_stacks_that_are_known_by_name_are_refused_too(tmp_path):
    model = model_of("qwen3-moe")
    source = shutil.copytree(model.path, tmp_path / "source")
    save_file({n: t.bfloat16() for n, t in model.module.state_dict().items()}, source / "model.safetensors")
    edit_json(source / "config.json", model_type="new_model")
    with pytest.raises(weightcast.UnsupportedError, match="only as stacks"):
        weightcast.export(source, tmp_path / "out", "hf", quant="fp8-block")
    weightcast.export(source, tmp_path / "out", "hf", quant="fp8-block", verify=True, **NO_EXPERTS)
    edit_json(tmp_path / "out" / "config.json", model_type="qwen3_moe")
    assert_transformers_computes(tmp_path / "out", model)


def with_a_draft_layer(tensors):
    layer = {name: tensor for name, tensor in tensors.items() if ".layers.1." in name}
    tensors.update({name.replace(".layers.1.", ".layers.2."): tensor.clone() for name, tensor in layer.items()})


def within_a_wrapper(tensors):
    tensors.update({f"language_model.{name}": tensors.pop(name) for name in list(tensors)})


@pytest.mark.parametrize(
    ("case", "scheme", "change", "modules"),
    [
        ("qwen3-next", "nvfp4", None, ["model.layers.0.linear_attn.conv1d"]),
        ("nemotron-h", "fp8-static", None, ["model.layers.0.mixer.conv1d"]),
        ("deepseek-v3", "nvfp4", None, ["model.layers.0.self_attn.kv_b_proj"]),
        ("deepseek-v3", "fp8-block", with_a_draft_layer, ["model.layers.2", "model.layers.2.mlp.experts.backend"]),
        ("gpt-oss", "fp8-block", None, ["model.block.1.mlp.experts.backend", "model.block.1.mlp.gate"]),
        ("llama4", "fp8-block", within_a_wrapper, ["model.layers.1.feed_forward.experts.backend"]),
    ],
)
def test_floats_are_excluded_by_the_whole_names_that_tensorrt_llm_has(case, scheme, change, modules, tmp_path):
    model = tiny(case, dtype="bfloat16") if case == "nemotron-h" else model_of(case)
    source, out = shutil.copytree(model.path, tmp_path / "source"), tmp_path / "out"
    if change:
        edit_tensors(source / "model.safetensors", change)
    if change is within_a_wrapper:
        edit_json(source / "config.json", model_type="new_model")
    weightcast.export(source, out, "hf", **options_for(scheme), **(NO_EXPERTS if case in ("gpt-oss", "llama4") else {}))
    if scheme == "fp8-block":
        globs = config_of(out)["quantization_config"]["modules_to_not_convert"]
    else:
        globs = config_of(out, "hf_quant_config.json")["quantization"]["exclude_modules"]
    assert all(any(fnmatch.fnmatchcase(module, glob) for glob in globs) for module in modules)
    assert not [name for name in codes_in(out) if any(fnmatch.fnmatchcase(name[: -len(".weight")], g) for g in globs)]


@trtllm_source.needs_source()
@pytest.mark.parametrize(
    ("case", "scheme", "options", "loads"),
    [
        *(("deepseek-v3", scheme, {}, True) for scheme in ("fp8-block", "fp8-static", "nvfp4")),
        *(("mixtral", scheme, NO_EXPERTS, True) for scheme in ("fp8-block", "fp8-static", "nvfp4")),
        ("phi3", "fp8-static", {}, True),
        ("llama-tied", "fp8", {}, False),
        ("mixtral", "fp8", {}, False),
    ],
    ids=str,
)
def test_tensorrt_llm_loads_just_what_it_is_said_to(case, scheme, options, loads, tmp_path):
    exported(case, scheme, tmp_path, **options)
    assert ("keep" in weightcast.inspect(tmp_path).engines["trtllm"]) == loads
    if loads:
        assert trtllm_source.load_in_pytorch_backend(tmp_path).endswith("ForCausalLM")
        return
    with pytest.raises(trtllm_source.RejectedError):
        trtllm_source.load_in_pytorch_backend(tmp_path)


@trtllm_source.needs_source()
@pytest.mark.parametrize(
    ("case", "options", "floats"),
    [("gpt-oss", NO_EXPERTS, "mlp."), ("qwen3-moe", NO_EXPERTS, "mlp.")],
)
def test_tensorrt_llm_expects_floats_where_the_folder_has_them(case, options, floats, tmp_path):
    coded = trtllm_source.call("pytorch_backend", "coded", str(exported(case, "fp8-static", tmp_path, **options)))
    assert any("o_proj" in name for name in coded) and not [name for name in coded if floats in name]


@pytest.mark.parametrize("scheme", ["fp8", "int4-group"])
def test_a_tower_stays_in_floats_under_the_names_that_transformers_gives_it(scheme, tmp_path):
    from transformers import LlavaConfig, LlavaForConditionalGeneration

    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = model_of("llama-tied").module.config.to_dict()
    torch.manual_seed(0)
    model = LlavaForConditionalGeneration(LlavaConfig(vision_config=vision, text_config=text))
    model.save_pretrained(tmp_path / "source")
    weightcast.export(tmp_path / "source", tmp_path / "out", "hf", quant=scheme, quant_exclude="*.0.mlp")
    expected = with_quantizers.logits(tmp_path / "source", IDS)
    assert np.abs(with_quantizers.logits(tmp_path / "out", IDS) - expected).mean() < 0.3 * expected.std()
