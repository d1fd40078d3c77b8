"""Declarations that are in force without codes, or left over, and the names and headers that belong to one."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import weightcast
from oracles import with_quantizers
from oracles.quantizers import made
from support.cli import run
from support.folders import copied, edit_json, edit_tensors
from support.models import IDS, tiny
from support.quantized import adapter_for, assert_same_bits, config_of, tensors_in
from weightcast.runtime_formats.quantized.module_names import without_holder

FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
DENSE = {"quant_method": "compressed-tensors", "format": "dense", "quantization_status": "frozen"}
CHANGING_WEIGHTS = {
    "bitnet": {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"},
    "unknown": {"quant_method": "fp_quant", "pseudoquantization": True},
    "simulated": DENSE | {"config_groups": {"group_0": {"targets": ["Linear"], "weights": FP8}}},
    "rotated": DENSE | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
}
OF_THE_CACHE = {
    "compressed-tensors": (DENSE | {"kv_cache_scheme": FP8}, "self_attn.{0}_scale"),
    "modelopt": ({"quant_method": "modelopt", "kv_cache_scheme": FP8}, "self_attn.{0}_proj.{0}_scale"),
}


@pytest.mark.parametrize("name", CHANGING_WEIGHTS)
def test_one_that_changes_float_weights_is_kept_or_refused_by_name(name, tmp_path):
    declared = CHANGING_WEIGHTS[name]
    source = copied(tmp_path, quantization_config=declared)
    weightcast.export(source, tmp_path / "kept", "hf", verify=True)
    assert config_of(tmp_path / "kept")["quantization_config"] == declared
    for target, out, *flags in (("gguf", "m.gguf"), ("trtllm", "ranks"), ("hf", "floats", "--quant", "none")):
        command = ("export", target, source, tmp_path / out, *flags)
        result = run(*command)
        assert result.code == 2 and declared["quant_method"] in result.err
        assert "--set quantization_config=null" in result.err
        assert run(*command, "--set", "quantization_config=null", "--dry-run").code == 0


def test_an_adapter_is_not_merged_into_weights_that_are_rounded_at_run_time(tmp_path):
    source = copied(tmp_path, quantization_config=CHANGING_WEIGHTS["bitnet"])
    module = "model.layers.0.mlp.up_proj"
    adapter_for(tmp_path / "lora", {module: tensors_in(source)[f"{module}.weight"].shape})
    with pytest.raises(weightcast.UnsupportedError, match="bitnet"):
        weightcast.export(source, tmp_path / "out", "hf", lora=tmp_path / "lora")


@pytest.mark.parametrize("name", OF_THE_CACHE)
@pytest.mark.parametrize("quant", [None, "keep"])
def test_one_of_the_cache_alone_is_kept_with_its_scales(name, quant, tmp_path):
    declared, scale = OF_THE_CACHE[name]
    source = copied(tmp_path, quantization_config=declared)
    scales = {f"model.layers.{n}.{scale.format(part)}": torch.tensor([0.5 + n]) for n in range(3) for part in "kv"}
    edit_tensors(source / "model.safetensors", lambda tensors: tensors.update(scales))
    assert not weightcast.export(source, tmp_path / "kept", "hf", quant=quant, verify=True).warnings
    assert_same_bits(tensors_in(tmp_path / "kept"), tensors_in(source))
    assert config_of(tmp_path / "kept")["quantization_config"] == declared
    weightcast.export(source, tmp_path / "ranks", "trtllm", quant=quant)
    assert config_of(tmp_path / "ranks")["quantization"]["kv_cache_quant_algo"] == "FP8"
    weightcast.export(source, tmp_path / "floats", "hf", quant="none", verify=True)
    assert tensors_in(tmp_path / "floats").keys() == tensors_in(source).keys() - scales.keys()


@pytest.mark.parametrize("case", ["llama", "granite"])
@pytest.mark.parametrize("name", ["gptq", "bnb-nf4", "compressed-int4"])
def test_one_that_is_left_over_is_dropped(case, name, tmp_path):
    source = copied(tmp_path, case, quantization_config=config_of(made(name)[0])["quantization_config"])
    weightcast.export(source, tmp_path / "out", "hf", verify=True)
    assert "quantization_config" not in config_of(tmp_path / "out")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_torchaos_headers_and_scales_are_kept_in_every_shard(dtype, tmp_path):
    source = copied(tmp_path, "qwen3", quantization_config={"quant_method": "torchao"})
    tensors, module = tensors_in(source), "model.layers.0.mlp.up_proj"
    metadata = {"format": "pt", "tensor_names": json.dumps(list(tensors)), f"{module}.weight": '{"_type": "Codes"}'}
    weight = tensors.pop(f"{module}.weight")
    stored = {f"{module}._weight_qdata": weight.to(dtype), f"{module}._weight_scale": torch.rand(len(weight), 1)}
    save_file(tensors | stored, source / "model.safetensors", metadata)
    weightcast.export(source, tmp_path / "out", "hf", dtype="bf16", max_shard_size="1MB", verify=True)
    shards = list((tmp_path / "out").glob("*.safetensors"))
    assert len(shards) > 1 and all(safe_open(shard, "pt").metadata() == metadata for shard in shards)
    assert_same_bits({name: tensors_in(tmp_path / "out")[name] for name in stored}, stored)


@pytest.mark.parametrize(("name", "group"), [("gptq", 64), ("awq", 32)])
def test_autorounds_packings_are_undone(name, group, tmp_path):
    source, expected = shutil.copytree(made(name)[0], tmp_path / "source"), made(name)[1]
    declared = {"quant_method": "auto-round", "bits": 4, "group_size": group}
    edit_json(source / "config.json", quantization_config=declared | {"packing_format": f"auto_round:auto_{name}"})
    weightcast.export(source, tmp_path / "out", "hf", quant="none", dtype="fp32")
    for key, weight in tensors_in(tmp_path / "out").items():
        if "_proj" in key:
            np.testing.assert_allclose(weight, expected[key], rtol=2e-3, atol=1e-4)
    edit_json(source / "config.json", quantization_config=declared | {"packing_format": "auto_round:exllamav2"})
    with pytest.raises(weightcast.UnsupportedError, match="AutoRound in the format"):
        weightcast.export(source, tmp_path / "other", "hf", quant="none")


NAMES = [f"model.layers.{layer}.mlp.{part}.weight" for layer in (0, 1, 10) for part in ("up", "down")]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("model.language_model.layers.0.mlp.up", ["model.layers.0.mlp.up"]),
        ("language_model.model.layers.1*", ["model.layers.1*"]),
        (r"re:model\.language_model\.layers\.0\..*", [r"re:model\.layers\.0\..*"]),
        ("re:.*language_model.*down$", ["re:.*model.*down$"]),
        (r"re:model\.lang\w+\.layers\.1\.", [r"re:(model\.layers\.1\.mlp\.down|model\.layers\.1\.mlp\.up)$"]),
        ("model.*.layers.0.*", ["model.layers.0.mlp.down", "model.layers.0.mlp.up"]),
        ("re:.*visual.*", ["re:.*visual.*"]),
    ],
)
def test_an_entry_names_the_same_modules_outside_its_wrapper(before, after):
    assert without_holder({"ignore": [before]}, "language_model", NAMES) == {"ignore": after}


def test_patterns_that_are_keys_are_renamed_too():
    declared = {"dynamic": {r"-:model\.language_model\.layers\.0\.": {}}}
    assert without_holder(declared, "language_model", NAMES) == {"dynamic": {r"-:model\.layers\.0\.": {}}}


@pytest.mark.parametrize("pattern", [r"re:model\.language_model\.layers\.0\..*", r"re:.*\.lang\w+\.layers\.0\."])
def test_the_text_model_of_a_quantised_wrapper_computes_the_same(pattern, tmp_path):
    source, text = tmp_path / "source", tmp_path / "text"
    weightcast.export(tiny("qwen3.5", dtype="bfloat16").path, text, "hf", quant="fp8", quant_exclude="*.layers.0")
    config = config_of(shutil.copytree(text, source))
    (source / "weightcast.json").unlink()
    declared = config.pop("quantization_config")
    others = [name.replace("model.", "model.language_model.") for name in declared["ignore"] if ".0." not in name]
    wrapper = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"], "text_config": config}
    wrapper["quantization_config"] = declared | {"ignore": [*others, pattern]}
    (source / "config.json").write_text(json.dumps(wrapper))
    tensors = {name.replace("model.", "model.language_model."): each for name, each in tensors_in(text).items()}
    save_file(tensors, source / "model.safetensors")
    weightcast.export(source, tmp_path / "out", "hf", modalities="text", verify=True)
    np.testing.assert_array_equal(*(with_quantizers.logits(folder, IDS) for folder in (tmp_path / "out", text)))
