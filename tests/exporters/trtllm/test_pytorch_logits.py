"""`export hf --for trtllm`, computed by the model classes of TensorRT-LLM's PyTorch backend, against transformers.

The cases are all the tiny models whose class it has, and the schemes are its column of the table of engines.
"""

import math
import shutil

import numpy as np
import pytest

import weightcast
from oracles import quantizers, trtllm_source
from support.folders import edit_json, edit_tensors
from support.models import IDS, ORIGINAL, VARIANTS, Tiny, tiny
from support.pytorch_backend import CLASSES, Expected, errors, in_blocks, servable
from support.quantized import config_of, options_for, tensors_in
from support.trtllm import windows_of
from weightcast.exporters.hf.pytorch_assumptions import ASSUMED
from weightcast.exporters.hf.pytorch_backend import LISTED, UNLISTED
from weightcast.exporters.hf.quant.kinds import kinds_of
from weightcast.exporters.serving.cells import cell, column
from weightcast.quantization.schemes import offered_by
from weightcast.runtime_formats.quantized.form import FLOATS

pytestmark = trtllm_source.needs_source()
KNOWN = [case for case, name in CLASSES.items() if name in (*LISTED, *UNLISTED)]
CASES = [case for case in KNOWN if case != "ministral3+vision"]
QUANTISED = [case for case in CASES if case not in VARIANTS or case in ("llama-tied", "llama-biases")]
ONLY_IN_BF16 = [f"{name}ForCausalLM" for name in ("DeepseekV32", "Exaone4", "MiniMaxM2", "Starcoder2")]
OTHER_VALUES = {
    "hidden_act": "gelu",
    "rope_scaling": ORIGINAL | {"rope_type": "yarn", "factor": 8.0},
    "mlp_only_layers": [1],
    "decoder_sparse_step": 2,
    "final_logit_softcapping": 2.0,
    "swiglu_limit": 1.5,
    "time_step_limit": [0.3, 1.1],
}
"""For the assumed keys that are no flags."""


def served_logits(folder, tp=1):
    return trtllm_source.pytorch_logits(folder, IDS, tp, windows_of(folder))


def kinds_in(folder):
    return kinds_of(config_of(folder), tensors_in(folder))


def test_no_case_whose_class_it_has_is_left_out():
    known = trtllm_source.call("pytorch_backend", "classes")
    assert [case for case, name in CLASSES.items() if name in known] == KNOWN


def test_each_cell_that_is_marked_as_run_has_a_case():
    kinds = {kind for case in QUANTISED for kind in kinds_in(in_blocks(case))}
    marked = [found for found in column("trtllm") if found.is_run]
    assert marked and not [found for found in marked if found.refusal or not kinds.issuperset(found.kinds)]


def assert_served(source, tmp_path, scheme=None, **options):
    out = tmp_path / "out"
    weightcast.export(source, out, "hf", engine="trtllm", verify=True, **options)
    expected = Expected(out, tmp_path / "floats")
    for tp in (1, 2):
        expected.assert_met(served_logits(out, tp), scheme, kv_cache="kv_cache" in options)


@pytest.mark.parametrize("case", [case for case in CASES if CLASSES[case] not in ONLY_IN_BF16])
def test_fp32(case, tmp_path):
    model = servable(case)
    weightcast.export(model.path, tmp_path, "hf", engine="trtllm")
    for tp in (1, 2):
        np.testing.assert_allclose(served_logits(tmp_path, tp), model.logits(), atol=2e-4)


@pytest.mark.parametrize("case", QUANTISED)
def test_bf16(case, tmp_path):
    assert_served(servable(case, dtype="bfloat16").path, tmp_path)


@pytest.mark.parametrize("scheme", offered_by("hf"))
@pytest.mark.parametrize("case", QUANTISED)
def test_schemes(case, scheme, tmp_path):
    """Where the table refuses only the experts, they stay in floats."""
    source = in_blocks(case)
    options = options_for(scheme) | {"rounding": "nearest"}
    if scheme == "fp8-static" and {"fused", "latent"}.isdisjoint(kinds_in(source)):  # These load no such scales.
        options["kv_cache"] = "fp8"
    if cell("trtllm", scheme, kinds_in(source)).refusal or (case, scheme) == ("qwen3-moe+vision", "fp8-block"):
        with pytest.raises(weightcast.UnsupportedError, match="TensorRT-LLM"):
            weightcast.export(source, tmp_path / "out", "hf", engine="trtllm", dry_run=True, **options)
        if cell("trtllm", scheme, kinds_in(source), experts=[FLOATS]).refusal:
            return
        options["quant_exclude"] = "*.experts"
    assert_served(source, tmp_path, scheme, **options)


@pytest.mark.parametrize("scheme", [scheme for scheme in offered_by("hf") if not cell("trtllm", scheme).refusal])
def test_more_ranks_than_kv_heads(scheme, tmp_path):
    report = weightcast.export(in_blocks("qwen3"), tmp_path / "out", "hf", engine="trtllm", **options_for(scheme))
    if any("above the 2 kv heads" in note for note in report.notes):
        with pytest.raises(trtllm_source.RejectedError):
            served_logits(tmp_path / "out", 4)
    else:
        Expected(tmp_path / "out", tmp_path / "floats").assert_met(served_logits(tmp_path / "out", 4), scheme)


def test_hunyuan_in_int4_takes_half_as_many_ranks_as_kv_heads(tmp_path):
    report = weightcast.export(in_blocks("hunyuan"), tmp_path, "hf", engine="trtllm", quant="int4-group")
    assert any("above the 2 kv heads" in note for note in report.notes)
    planned = weightcast.plan(in_blocks("hunyuan"), "4xH100").deployments
    assert max(each.tp for each in planned if each.scheme == "int4-group") == 2
    with pytest.raises(trtllm_source.RejectedError):
        served_logits(tmp_path, 4)


@pytest.mark.parametrize("case", ["llama-biases", "qwen3"])
def test_codes_that_are_kept_from_symmetric_gptq(case, tmp_path):
    quantizers.gptq(in_blocks(case, "float16"), tmp_path / "source", group_size=128, sym=True)
    assert_served(tmp_path / "source", tmp_path, "int4-group", quant="keep")


@pytest.mark.parametrize("scheme", ["int4-group", "fp8", "fp8-static", "nvfp4"])
def test_codes_that_are_kept_from_compressed_tensors(scheme, tmp_path):
    floats = in_blocks("llama-biases")
    weightcast.export(floats, tmp_path / "source", "hf", engine="transformers", **options_for(scheme))
    assert config_of(tmp_path / "source")["quantization_config"]["quant_method"] == "compressed-tensors"
    assert_served(tmp_path / "source", tmp_path, scheme, quant="keep")


def assert_refused_with_cause(model, key, tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match=key):
        weightcast.export(model.path, tmp_path, "hf", engine="trtllm")
    weightcast.export(model.path, tmp_path, "hf")
    try:
        error = np.median(errors(served_logits(tmp_path), model.logits()))
    except trtllm_source.RejectedError:
        error = math.inf
    assert error > 0.03


@pytest.mark.parametrize(("name", "key"), [(name, key) for name, keys in ASSUMED.items() for key in keys])
def test_a_key_that_it_would_not_obey_is_refused(name, key, tmp_path):
    case = [case for case in CASES if CLASSES[case] == name and case not in VARIANTS][-1]
    other = OTHER_VALUES.get(key, not ASSUMED[name][key])
    assert_refused_with_cause(servable(case, **{key: other}), key, tmp_path)


@pytest.mark.parametrize(("case", "windows"), [("gpt-oss", "GGG"), ("exaone4", "GLL")])
def test_windows_that_it_would_misplace_are_refused(case, windows, tmp_path):
    kinds = [{"L": "sliding_attention", "G": "full_attention"}[letter] for letter in windows]
    assert_refused_with_cause(servable(case, layer_types=kinds), "layer_types", tmp_path)


def test_heads_that_it_would_size_otherwise_are_refused(tmp_path):
    assert_refused_with_cause(tiny("hunyuan-moe"), "head_dim", tmp_path)


@pytest.mark.parametrize("scheme", ["fp8-block", "nvfp4"])
def test_kimi_k2_is_served_as_deepseek_v3(scheme, tmp_path):
    source = shutil.copytree(in_blocks("deepseek-v3"), tmp_path / "source")
    edit_json(source / "config.json", model_type="kimi_k2")
    for name, folder in (("kimi", source), ("deepseek", in_blocks("deepseek-v3"))):
        weightcast.export(folder, tmp_path / name, "hf", engine="trtllm", rounding="nearest", **options_for(scheme))
    assert config_of(tmp_path / "kimi")["model_type"] == "kimi_k2"
    Expected(tmp_path / "deepseek", tmp_path / "floats").assert_met(served_logits(tmp_path / "kimi", 2), scheme)


def test_a_language_model_that_its_transformers_lacks_is_refused(tmp_path):
    assert_refused_with_cause(servable("ministral3+vision"), "ministral3", tmp_path)


def test_a_folder_without_the_config_class_that_its_transformers_lacks_is_refused(tmp_path):
    assert_refused_with_cause(tiny("minimax-m2"), "auto_map", tmp_path)


def test_the_stacks_of_transformers_5_are_refused_for_qwen3_vl(tmp_path):
    model = servable("qwen3-moe+vision")
    source = shutil.copytree(model.path, tmp_path / "source")
    edit_tensors(source / "model.safetensors", lambda old: {n: t.mT if ".experts." in n else t for n, t in old.items()})
    assert_refused_with_cause(Tiny(source, model.module), "as they are published", tmp_path / "out")
