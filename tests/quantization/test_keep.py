"""`--quant keep`, with and without an adapter."""

import shutil

import numpy as np
import pytest
import torch

import weightcast
from oracles import quantizers, trtllm
from oracles.quantizers import MAKERS, made
from support.folders import edit_json, edit_tensors
from support.gpt_oss import with_random_mxfp4_experts
from support.models import IDS, tiny
from support.quantized import BLOCKS, adapter_for, assert_same_bits, config_of, options_for, tensors_in
from weightcast.families import portable_config

DOWN, QUERY = "model.layers.0.mlp.down_proj", "model.layers.0.self_attn.q_proj"
RANKS = BLOCKS | {"head_dim": 64, "num_key_value_heads": 2}


@pytest.mark.parametrize("name", MAKERS)
def test_a_folder_keeps_every_bit(name, tmp_path):
    source, _ = made(name)
    report = weightcast.export(source, tmp_path / "kept", "hf", quant="keep", verify=True)
    assert not report.warnings and any("This folder is for" in note for note in report.notes)
    assert_same_bits(tensors_in(tmp_path / "kept"), tensors_in(source))
    assert config_of(tmp_path / "kept") == portable_config(config_of(source))
    by_default = weightcast.export(source, tmp_path / "default", "hf", dry_run=True)
    assert not by_default.warnings and by_default.options["quant"] == "keep"


@pytest.mark.parametrize("name", MAKERS)
def test_an_adapter_is_merged_and_rounded_again_into_the_same_form(name, tmp_path):
    source, base = made(name)
    deltas = adapter_for(tmp_path / "lora", {DOWN: base[f"{DOWN}.weight"].shape})
    report = weightcast.export(source, tmp_path / "out", "hf", lora=tmp_path / "lora", quant="keep", verify=True)
    assert report.warning_codes == ("requantised",)
    assert config_of(tmp_path / "out")["quantization_config"] == config_of(source)["quantization_config"]
    written, original = tensors_in(tmp_path / "out"), tensors_in(source)
    assert_same_bits(*({n: t for n, t in each.items() if DOWN not in n} for each in (written, original)))
    if "across-rows" not in name:  # Its bytes were stored under another dtype's name.
        assert {n: (t.dtype, t.shape) for n, t in written.items()} == {
            n: (t.dtype, t.shape) for n, t in original.items()
        }
    merged = base[f"{DOWN}.weight"] + deltas[f"{DOWN}.weight"]
    error = np.linalg.norm(weightcast.load(tmp_path / "out")["layers.0.mlp.down.weight"].numpy() - merged)
    assert error < (0.5 if "2-bit" in name else 0.27 if "3-bit" in name else 0.14) * np.linalg.norm(merged)


@pytest.mark.parametrize("target", ["hf", "trtllm"])
@pytest.mark.parametrize("scheme", ["fp8-static", "nvfp4"])
def test_fused_matrices_still_share_a_scale_after_an_adapter(scheme, target, tmp_path):
    base, out = tmp_path / "base", tmp_path / "out"
    weightcast.export(tiny(dtype="bfloat16", **BLOCKS).path, base, "hf", **options_for(scheme))
    adapter_for(tmp_path / "lora", {QUERY: (256, 256)})
    report = weightcast.export(base, out, target, lora=tmp_path / "lora", quant="keep", verify=True)
    assert "requantised" in report.warning_codes
    if target == "hf":
        scale = "weight_scale_2" if scheme == "nvfp4" else "weight_scale"
        names = [f"model.layers.0.self_attn.{part}_proj.{scale}" for part in "qkv"]
        old, new = ({tensors_in(folder)[name].item() for name in names} for folder in (base, out))
        assert len(new) == 1 and new != old


def fused_source(scheme, folder):
    model = tiny(dtype="bfloat16", **RANKS)
    if scheme in ("gptq", "awq"):
        getattr(quantizers, scheme)(model.path, folder, group_size=64)
    else:
        weightcast.export(model.path, folder, "hf", **options_for(scheme))
    return folder


@pytest.mark.parametrize("scheme", ["fp8", "gptq", "awq"])
def test_ranks_keep_k_and_v_beside_a_changed_q_if_they_share_no_scale(scheme, tmp_path):
    source, lora = fused_source(scheme, tmp_path / "source"), tmp_path / "lora"
    adapter_for(lora, {QUERY: (512, 256)})
    weightcast.export(source, tmp_path / "base", "trtllm", quant="keep")
    weightcast.export(source, tmp_path / "tuned", "trtllm", quant="keep", lora=lora, verify=True)
    base, tuned = (weightcast.load(tmp_path / name).tensors for name in ("base", "tuned"))
    changed = [name for name in base if not np.array_equal(base[name].numpy(), tuned[name].numpy())]
    assert changed == ["layers.0.attn.q.weight"]


@pytest.mark.parametrize(
    ("scheme", "scale"),
    [
        ("fp8-static", "model.layers.1.self_attn.k_proj.weight_scale"),
        ("nvfp4", "model.layers.1.self_attn.k_proj.weight_scale_2"),
        ("nvfp4", f"{DOWN}.weight_scale_2"),
    ],
)
def test_an_adapter_excuses_only_the_matrices_that_shared_a_scale_with_it(scheme, scale, tmp_path):
    source, lora, out = fused_source(scheme, tmp_path / "source"), tmp_path / "lora", tmp_path / "out"
    adapter_for(lora, {QUERY: (512, 256)})
    weightcast.export(source, out, "hf", quant="keep", lora=lora, verify=True)
    edit_tensors(out / "model.safetensors", lambda tensors: tensors[scale].mul_(1 + 2**-20))
    with pytest.raises(weightcast.VerificationError) as failure:
        weightcast.verify(out)
    assert "was to be kept" in str(failure.value.report.steps["values"])


def test_ranks_with_one_scale_for_q_k_and_v_still_have_one_after_an_adapter(tmp_path):
    weightcast.export(tiny(dtype="bfloat16", **RANKS).path, tmp_path / "base", "trtllm", **options_for("fp8-static"))
    adapter_for(tmp_path / "lora", {QUERY: (512, 256)})
    weightcast.export(tmp_path / "base", tmp_path / "out", "trtllm", lora=tmp_path / "lora", quant="keep", verify=True)
    assert config_of(tmp_path / "out")["quantization"]["quant_algo"] == "FP8"


def test_experts_that_share_awqs_factors_are_not_changed_one_by_one(tmp_path):
    base, lora = tmp_path / "base", tmp_path / "lora"
    weightcast.export(tiny("mixtral", dtype="bfloat16", **RANKS).path, base, "trtllm", quant="int4-group")
    factors = "transformer.layers.0.mlp.proj.prequant_scaling_factor"
    edit_tensors(base / "rank0.safetensors", lambda tensors: tensors[factors].mul_(2))
    adapter_for(lora, {"model.layers.0.block_sparse_moe.experts.0.w2": (256, 512)})
    with pytest.raises(weightcast.UnsupportedError, match=r"factors.*quant.*none"):
        weightcast.export(base, tmp_path / "out", "trtllm", lora=lora, quant="keep")


def test_by_name_a_scheme_is_kept_undone_and_given_an_adapter(tmp_path):
    source = shutil.copytree(made("compressed-int4")[0], tmp_path / "source")
    edit_json(source / "config.json", model_type="new_model", architectures=["NewForCausalLM"])
    base = made("compressed-int4")[1]
    deltas = adapter_for(tmp_path / "lora", {DOWN: (192, 320)})
    report = weightcast.export(source, tmp_path / "kept", "hf", verify=True)
    assert report.depth == "by name" and "This folder is for vLLM, SGLang and transformers." in report.notes
    assert_same_bits(tensors_in(tmp_path / "kept"), tensors_in(source))
    report = weightcast.export(source, tmp_path / "merged", "hf", lora=tmp_path / "lora", quant="keep", verify=True)
    assert "requantised" in report.warning_codes and tensors_in(tmp_path / "merged").keys() == tensors_in(source).keys()
    weightcast.export(source, tmp_path / "floats", "hf", lora=tmp_path / "lora", quant="none", dtype="fp32")
    weightcast.export(source, tmp_path / "plain", "hf", quant="none")
    for name in ("merged", "floats", "plain"):
        assert weightcast.verify(tmp_path / name).ok
    assert {tensor.dtype for tensor in tensors_in(tmp_path / "plain").values()} == {torch.bfloat16}
    assert "quantization_config" not in config_of(tmp_path / "plain")
    written = tensors_in(tmp_path / "floats")[f"{DOWN}.weight"]
    np.testing.assert_allclose(written, base[f"{DOWN}.weight"] + deltas[f"{DOWN}.weight"], atol=1e-6)


@pytest.mark.parametrize("name", ["compressed-int8-packed", "compressed-rows", "compressed-nvfp4", "gptq", "bnb-nf4"])
def test_the_same_engines_are_named_by_name(name, tmp_path):
    source = shutil.copytree(made(name)[0], tmp_path / "source")
    edit_json(source / "config.json", model_type="new_model", architectures=["LlamaForCausalLM"])
    modelled, by_name = (
        weightcast.export(each, tmp_path / "out", "hf", quant="keep", dry_run=True) for each in (made(name)[0], source)
    )
    assert "This folder is for" in modelled.notes[0] and by_name.notes[1:] == modelled.notes


def test_a_scheme_that_cannot_be_read_is_still_kept(tmp_path):
    source = shutil.copytree(made("gptq")[0], tmp_path / "source")
    edit_json(source / "config.json", quantization_config={"quant_method": "aqlm"})
    weightcast.export(source, tmp_path / "kept", "hf", quant="keep", verify=True)
    assert_same_bits(tensors_in(tmp_path / "kept"), tensors_in(source))
    with pytest.raises(weightcast.UnsupportedError, match="aqlm"):
        weightcast.export(source, tmp_path / "floats", "hf", quant="none")


def test_gpt_oss_reads_as_transformers_reads_it(tmp_path):
    source = shutil.copytree(tiny("gpt-oss", dtype="bfloat16", intermediate_size=96).path, tmp_path / "source")
    tensors, expected = with_random_mxfp4_experts(source)
    assert weightcast.export(source, tmp_path / "kept", "hf", verify=True).depth == "modelled"
    assert_same_bits(tensors_in(tmp_path / "kept"), tensors)
    weightcast.export(source, tmp_path / "floats", "hf", quant="none", verify=True)
    assert_same_bits({name: tensors_in(tmp_path / "floats")[name] for name in expected}, expected)


@pytest.mark.parametrize(
    ("maker", "settings", "tp"),
    [
        (quantizers.gptq, {"group_size": 128}, 1),
        (quantizers.gptq, {"group_size": 128}, 4),
        (quantizers.gptq, {"group_size": -1}, 2),
        (quantizers.awq, {"group_size": 64}, 2),
        (quantizers.compressed_tensors, MAKERS["compressed-int4"][1], 2),
        (quantizers.compressed_tensors, {"strategy": "tensor"}, 2),
    ],
)
def test_ranks_compute_what_the_source_does(maker, settings, tp, tmp_path):
    model = tiny("llama-biases", dtype="float16", **RANKS)
    maker(model.path, tmp_path / "source", **settings)
    report = weightcast.export(tmp_path / "source", tmp_path / "kept", "trtllm", quant="keep", tp=tp, verify=True)
    assert not report.warnings
    weightcast.export(tmp_path / "source", tmp_path / "floats", "trtllm", dtype="fp32")
    np.testing.assert_allclose(*(trtllm.logits(tmp_path / name, IDS) for name in ("kept", "floats")), atol=0.02)
    weightcast.export(tmp_path / "kept", tmp_path / "back", "hf", quant="keep", verify=True)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("gptq-act-order", "act-order"),
        ("gptq-2-bit", "2 bits"),
        ("awq", "groups of 64 or 128"),
        ("bnb-nf4", "bnb-4bit"),
    ],
)
def test_ranks_refuse_what_they_cannot_keep_and_the_advice_works(name, reason, tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match=f"{reason}.*quant.*none"):
        weightcast.export(made(name)[0], tmp_path, "trtllm", quant="keep")
    assert "dequantised" in weightcast.export(made(name)[0], tmp_path, "trtllm", quant="none").warning_codes


@pytest.mark.parametrize(
    ("case", "options"),
    [
        *(("llama-biases", {"quant": scheme}) for scheme in ("fp8", "int4-group", "int8-wo", "fp8-static", "nvfp4")),
        ("llama-biases", {"quant": "fp8-static", "kv_cache": "fp8", "quant_exclude": "*.layers.1.mlp"}),
        ("llama-biases", {"quant": "fp8", "kv_cache": "fp8"}),
        ("mixtral", {"quant": "int4-group"}),
        ("mixtral", {"quant": "fp8-static"}),
    ],
    ids=str,
)
def test_a_checkpoint_split_anew_has_the_bytes_of_a_direct_export(case, options, tmp_path):
    source, options = tiny(case, dtype="bfloat16", **RANKS).path, options_for(options["quant"]) | options
    weightcast.export(source, tmp_path / "first", "trtllm", tp=2, verify=True, **options)
    pp = 1 if "quant_exclude" in options else 2
    weightcast.export(source, tmp_path / "direct", "trtllm", pp=pp, **options)
    report = weightcast.export(tmp_path / "first", tmp_path / "anew", "trtllm", pp=pp, verify=True)
    assert not report.warnings
    for file in [*(tmp_path / "direct").glob("rank*"), tmp_path / "direct" / "config.json"]:
        assert (tmp_path / "anew" / file.name).read_bytes() == file.read_bytes(), file.name


@pytest.mark.parametrize("part", ["weight_scale", "input_scale"])
def test_verify_demands_equal_bits(part, tmp_path):
    base, out = tmp_path / "base", tmp_path / "out"
    weightcast.export(tiny(dtype="bfloat16", **BLOCKS).path, base, "hf", **options_for("fp8-static"))
    weightcast.export(base, out, "hf", quant="keep")
    edit_tensors(out / "model.safetensors", lambda tensors: tensors[f"{DOWN}.{part}"].mul_(1 + 2**-20))
    with pytest.raises(weightcast.VerificationError) as failure:
        weightcast.verify(out)
    assert "was to be kept" in str(failure.value.report.steps["values"])


def assert_merges(source, base, module, delta_of, folder):
    """`delta_of` turns the adapter's [out, in] update into the form of the unquantised weight."""
    name = f"{module}.weight"
    delta = delta_of(adapter_for(folder / "lora", {module: delta_of(base[name]).shape})[name])
    weightcast.export(source, folder / "floats", "hf", lora=folder / "lora", dtype="fp32", verify=True)
    np.testing.assert_allclose(tensors_in(folder / "floats")[name].numpy(), base[name] + delta, atol=1e-6)
    weightcast.export(source, folder / "kept", "hf", lora=folder / "lora", quant="keep", verify=True)


def test_an_adapter_is_merged_into_a_quantised_model_whose_floats_are_transposed(tmp_path):
    base = quantizers.gptq(tiny("gpt2", n_layer=1, n_inner=320).path, tmp_path / "source")
    assert_merges(tmp_path / "source", base, "transformer.h.0.mlp.c_fc", np.transpose, tmp_path)


def test_an_adapter_is_merged_into_an_early_gptq_model_with_biases_of_zero(tmp_path):
    folder, base = made("gptq")
    source = shutil.copytree(folder, tmp_path / "source")
    edit_tensors(source / "model.safetensors", lambda tensors: tensors.update({f"{DOWN}.bias": torch.zeros(192)}))
    assert_merges(source, base, DOWN, np.asarray, tmp_path)
