"""Folders in the schemes that weightcast rounds to."""

import copy
import shutil

import numpy as np
import pytest
import torch

import weightcast
from support.cli import run
from support.folders import edit_json, edit_tensors
from support.models import IDS, reference_logits, tiny
from support.quantized import BLOCKS, assert_same_bits, config_of, options_for, tensors_in
from weightcast.engines.forward import NumpySession
from weightcast.verification.distance import distance
from weightcast.verification.sample import prompt_for

EXPERTS = BLOCKS | {"moe_intermediate_size": 128}


def in_blocks(weight):
    blocks = weight.reshape(*weight.shape[:-2], -1, 128, weight.shape[-1] // 128, 128)
    scales = blocks.abs().amax((-3, -1), keepdim=True) / 448
    return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).reshape(weight.shape)


@pytest.mark.parametrize("is_stacked", [False, True])
def test_transformers_loads_blocks_with_experts_at_either_depth(is_stacked, tmp_path):
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM

    model = tiny("qwen3-moe", dtype="bfloat16", **EXPERTS)
    source = shutil.copytree(model.path, tmp_path / "source")
    if is_stacked:
        save_file({n: t.bfloat16() for n, t in model.module.state_dict().items()}, source / "model.safetensors")
    reference = copy.deepcopy(model.module)
    for name, parameter in reference.named_parameters():
        if "_proj" in name:
            parameter.data = in_blocks(parameter.data)
    assert not weightcast.export(source, tmp_path / "modelled", "hf", quant="fp8-block", verify=True).warnings
    if not is_stacked:
        edit_json(source / "config.json", model_type="new_model")
        report = weightcast.export(source, tmp_path / "named", "hf", quant="fp8-block", verify=True)
        assert report.depth == "by name" and not report.warnings
        assert len({str(config_of(tmp_path / each)["quantization_config"]) for each in ("modelled", "named")}) == 1
        edit_json(tmp_path / "named" / "config.json", model_type="qwen3_moe")
    for folder in ("modelled",) if is_stacked else ("modelled", "named"):
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path / folder, dtype=torch.float32)
        np.testing.assert_allclose(reference_logits(loaded, IDS), reference_logits(reference, IDS), atol=1e-3)


RECORDED_KL = {
    ("llama-tied", "fp8"): 0.034,
    ("qwen2", "fp8"): 0.037,
    ("phi3", "fp8"): 0.035,
    ("gemma3", "fp8"): 0.0027,
    ("mixtral", "fp8"): 0.10,
    ("deepseek-v3", "fp8"): 0.10,
    ("gpt-oss", "fp8"): 0.033,
    ("qwen3.5-moe", "fp8"): 0.58,
    ("granite4-hybrid", "fp8"): 0.012,
    ("phi3", "fp8-static"): 0.035,
    ("qwen3-moe", "fp8-static"): 0.019,
    ("deepseek-v3", "fp8-static"): 0.054,
    ("gemma4", "fp8-static"): 0.040,
    ("gemma4-moe", "fp8-static"): 0.058,
    ("qwen3.5-moe", "fp8-static"): 0.89,
    ("qwen2", "nvfp4"): 0.34,
    ("mixtral", "nvfp4"): 0.58,
}
"""What `verify` measured for each. Random recurrences and routers magnify any change."""


def kl_of_uniform_logits(folder):
    """What a model that has learnt nothing scores on the prompt of `verify`."""
    model = weightcast.load(folder)
    prompt = prompt_for(model, model.config.context)
    truth = NumpySession(model).feed(prompt.ids, all_logits=True, positions=prompt.positions)
    return distance(np.zeros_like(truth), truth).kl_divergence


@pytest.mark.parametrize(("case", "scheme"), RECORDED_KL)
def test_it_verifies_in_shards_and_what_stays_in_floats_is_listed(case, scheme, tmp_path):
    source = tiny(case, dtype="bfloat16").path
    options = {"quant_exclude": "*.experts"} if case in ("gpt-oss", "gemma4-moe", "granite4-hybrid") else {}
    report = weightcast.export(source, tmp_path, "hf", max_shard_size="300KB", **options_for(scheme), **options)
    assert any("This folder is for" in note for note in report.notes)
    logits = weightcast.verify(tmp_path).steps["logits"]
    bound = RECORDED_KL[case, scheme] * 4 / 3
    assert 0 < logits.figures["kl_divergence"] < bound < kl_of_uniform_logits(source)
    assert "activations" in logits.summary
    declared, tensors = config_of(tmp_path)["quantization_config"], tensors_in(tmp_path)
    plain = {name.removesuffix(".weight") for name, t in tensors.items() if t.ndim == 2 and t.element_size() > 1}
    plain = {name for name in plain if f"{name}.weight" in tensors}
    assert plain <= set(declared.get("ignore") or declared["modules_to_not_convert"])
    assert not [name for name in plain if name.endswith(("q_proj", "o_proj", "down_proj", "w2"))]
    assert not [
        name
        for name, t in tensors.items()
        if t.element_size() == 1 and ("embed" in name or "gate." in name) and "per_layer" not in name
    ]
    stacks = [name for name, t in tensors.items() if t.ndim == 3 and t.dtype == torch.bfloat16 and "conv" not in name]
    assert bool(stacks) == bool(options)


def test_a_vision_tower_stays_in_floats_by_name(tmp_path):
    source = shutil.copytree(tiny(dtype="bfloat16", **BLOCKS).path, tmp_path / "source")
    tower = {"model.visual.blocks.0.attn.qkv.weight": torch.ones(384, 128, dtype=torch.bfloat16)}
    edit_tensors(source / "model.safetensors", lambda tensors: tensors.update(tower))
    edit_json(source / "config.json", model_type="new_model")
    weightcast.export(source, tmp_path / "out", "hf", quant="fp8-block", verify=True)
    assert_same_bits({name: tensors_in(tmp_path / "out")[name] for name in tower}, tower)
    left = config_of(tmp_path / "out")["quantization_config"]["modules_to_not_convert"]
    assert left == ["lm_head", "model.embed_tokens", "model.visual.blocks.0.attn.qkv"]


def test_an_exclusion_takes_all_that_is_fused_with_it(tmp_path):
    source = tiny("mixtral", dtype="bfloat16", **BLOCKS).path
    flags = ["--quant", "fp8-block", "--quant-exclude", "*.0.self_attn.k_proj", "--quant-exclude", "*.1.*.experts.2"]
    result = run("export", "hf", source, tmp_path, *flags, "--verify")
    assert result.code == 0 and "q_proj" in result.err
    left = set(config_of(tmp_path)["quantization_config"]["modules_to_not_convert"])
    assert {f"model.layers.0.self_attn.{part}_proj" for part in "qkv"} | {
        "model.layers.1.block_sparse_moe.experts"
    } < left
    coded = [name for name, tensor in tensors_in(tmp_path).items() if tensor.element_size() == 1]
    assert len(coded) == 1 + 4 + 4 * 3 and not [name for name in coded if name.startswith(tuple(f"{m}." for m in left))]


@pytest.mark.parametrize(
    ("case", "options", "code"),
    [
        ("llama", {"quant": "fp8-static", "dtype": "fp32", "calibrate": "builtin"}, "quantised-dtype"),
        ("llama", {"quant": "fp8", "kv_cache": "fp8"}, "kv-cache-not-calibrated"),
    ],
)
def test_what_is_asked_for_against_advice_is_a_warning(case, options, code, tmp_path):
    assert weightcast.export(tiny(case).path, tmp_path, "hf", dry_run=True, **options).warning_codes == (code,)


def test_rows_are_16_bit_by_default_and_say_where_they_do_not_run(tmp_path):
    report = weightcast.export(tiny().path, tmp_path / "hf", "hf", quant="fp8")
    assert config_of(tmp_path / "hf")["dtype"] == "bfloat16"
    assert tensors_in(tmp_path / "hf")["model.norm.weight"].dtype == torch.bfloat16
    assert any("TensorRT-LLM does not load" in note for note in report.notes)
    for scheme in ("fp8", "int4-group", "int8-wo", "int4-wo"):
        report = weightcast.export(tiny(**BLOCKS).path, tmp_path / "ranks", "trtllm", quant=scheme, dry_run=True)
        assert any("B200 and B300 refuse it" in note for note in report.notes)


@pytest.mark.parametrize("scheme", ["fp8", "fp8-block", "fp8-static", "nvfp4"])
def test_verify_finds_a_code_that_is_two_steps_off(scheme, tmp_path):
    source, name = tiny(dtype="bfloat16", **BLOCKS).path, "model.layers.1.mlp.down_proj.weight"
    weightcast.export(source, tmp_path, "hf", rounding="nearest", **options_for(scheme))
    (tmp_path / "weightcast.json").unlink()
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors[name].view(torch.uint8)[7, 9].bitwise_xor_(2))
    with pytest.raises(weightcast.VerificationError, match=r"layers\.1\.mlp\.down_proj"):
        weightcast.verify(tmp_path, source=source)


def test_verify_rounds_activations_with_the_stored_scales(tmp_path):
    source = tiny(dtype="bfloat16", **BLOCKS).path
    weightcast.export(source, tmp_path, "hf", **options_for("fp8-static"))
    (tmp_path / "weightcast.json").unlink()
    honest = weightcast.verify(tmp_path, source=source).steps["logits"].figures["kl_divergence"]
    edit_tensors(tmp_path / "model.safetensors", lambda ts: [t.div_(3) for n, t in ts.items() if "input_scale" in n])
    assert weightcast.verify(tmp_path, source=source).steps["logits"].figures["kl_divergence"] > 2 * honest


@pytest.mark.parametrize(
    ("case", "flags", "reason"),
    [
        ("llama", "--quant nvfp4", "Add --calibrate"),
        ("llama", "--quant fp8-static", "Add --calibrate"),
        ("llama", "--quant gptq", "--quant keep"),
        ("llama", "--quant int8", "fp8-block"),
        ("llama", "--quant fp8 --quant-exclude nothing", "matches none"),
        ("llama", "--quant-exclude *", "goes with a --quant"),
        ("llama", "--kv-cache fp8", "Use --quant fp8."),
        ("gpt2", "--quant fp8", "[in, out]"),
    ],
)
def test_refusals_give_the_reason(case, flags, reason, tmp_path):
    result = run("export", "hf", tiny(case).path, tmp_path / "out", *flags.split())
    assert result.code == 2 and reason in result.err, result.err
