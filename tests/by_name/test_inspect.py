"""`inspect` at both depths, on quantised sources, and on the published configs of large models."""

import json
import math
import os

import pytest
import torch
import transformers

import weightcast
from support.any_class import WRAPPERS, quiet, tiny_of
from support.cli import run
from support.folders import copied
from support.models import tiny, write_tokenizer
from support.published import CONFIGS, write_configs

PUBLISHED = {
    "DeepSeek-V3": (671, 37, True),
    "Kimi-K2": (1026, 32, True),
    "gpt-oss-20b": (21, 4, True),
    "Llama-4-Scout": (109, 18, True),
    "MiniMax-M2.5": (229, 11, True),
    "Qwen3-VL-8B": (9, 9, True),
}
"""Billions of parameters, in all and for each token, and whether TensorRT-LLM's PyTorch backend lists the class."""
CLASSES_OF_TRANSFORMERS = {
    "KimiK25ForConditionalGeneration": "Kimi_K25ForConditionalGeneration",
    "MiMoForCausalLM": "Qwen2ForCausalLM",
}
SLOW = ("DeepSeek-V3", "Qwen3-235B-A22B-NVFP4", "Qwen3.5-35B-A3B", "Kimi-K2.5")


def weight_bytes(folder):
    """Of all safetensors files, without their headers."""
    files = [file.read_bytes() for file in folder.glob("*.safetensors")]
    return sum(len(data) - 8 - int.from_bytes(data[:8], "little") for data in files)


def test_a_mixture_with_vision_that_is_known_by_name(tmp_path):
    module = tiny_of("qwen3_vl_moe", WRAPPERS["qwen3_vl_moe"])
    module.config.text_config.clip_qkv = 8  # No family reads that here.
    module.bfloat16().save_pretrained(tmp_path)
    found = weightcast.inspect(tmp_path)
    experts = sum(each.numel() for name, each in module.named_parameters() if ".experts." in name)
    assert (found.depth, found.family, found.parameters) == ("by name", "qwen3_vl_moe", module.num_parameters())
    assert found.active_parameters == found.parameters - experts // 2
    assert (found.size, found.dtypes) == (weight_bytes(tmp_path), {"bf16": found.parameters})
    assert (found.parts["vision"], found.parts["experts"]) == (2 * module.model.visual.num_parameters(), 2 * experts)
    assert sum(found.parts.values()) == found.size
    assert (found.sizes["layers"], found.sizes["experts"], found.trtllm_pytorch_backend) == (4, 4, True)
    assert [target for target, each in found.targets.items() if each.verdict != "refused"] == ["hf"]
    shown = run("inspect", tmp_path).out
    assert all(word in shown for word in ("by name", "vision", "active", "lists"))


def test_active_parameters_of_a_modelled_mixture():
    module, found = tiny("mixtral").module, weightcast.inspect(tiny("mixtral").path)
    experts = sum(each.numel() for name, each in module.named_parameters() if ".experts." in name)
    idle = experts * (1 - module.config.num_experts_per_tok / module.config.num_local_experts)
    assert (found.active_parameters, found.trtllm_pytorch_backend) == (round(module.num_parameters() - idle), True)


@pytest.mark.parametrize(
    ("target", "options", "dtype", "split"),
    [
        ("hf", {"quant": "fp8"}, "float8_e4m3fn", {}),
        ("trtllm", {"quant": "fp8", "tp": 2}, "float8_e4m3fn", {"tp": 2, "pp": 1}),
        ("trtllm", {"quant": "int4-group", "pp": 3}, "int4", {"tp": 1, "pp": 3}),
    ],
)
def test_a_quantised_source_has_its_true_size_dtype_scheme_and_split(target, options, dtype, split, tmp_path):
    source = tiny(hidden_size=256, intermediate_size=512, num_attention_heads=8, dtype="bfloat16")
    weightcast.export(source.path, tmp_path / "out", target, **options)
    found = weightcast.inspect(tmp_path / "out")
    assert (found.parameters, next(iter(found.dtypes))) == (source.module.num_parameters(), dtype)
    assert found.size == pytest.approx(weight_bytes(tmp_path / "out"), rel=0.15 if split else 0)
    assert (found.split, options["quant"][:3] in found.quantization) == (split, True)


def test_without_a_tokenizer_the_verdict_is_that_of_the_export(tmp_path):
    source = copied(tmp_path)
    (source / "tokenizer.json").unlink()
    verdict = weightcast.inspect(source).targets["yalm"]
    assert verdict.verdict == "refused"
    with pytest.raises(weightcast.InputError) as refusal:
        weightcast.export(source, tmp_path / "a.yalm", "yalm")
    assert verdict.reasons[0] in str(refusal.value)


def shapes_of(config):
    """As transformers' class has them."""
    name = config["architectures"][0]
    model_class = getattr(transformers, CLASSES_OF_TRANSFORMERS.get(name, name))
    with quiet(), torch.device("meta"):
        stated = {key: value for key, value in config.items() if key != "quantization_config"}
        module = model_class(model_class.config_class.from_dict(stated))
    return {
        name: list(each.shape) for name, each in module.state_dict().items() if name not in module.all_tied_weights_keys
    }


def write_sparse(file, shapes):
    header, offset = {}, 0
    for name, shape in shapes.items():
        header[name] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [offset, offset := offset + 2 * math.prod(shape)],
        }
    text = json.dumps(header).encode()
    with file.open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        out.truncate(8 + len(text) + offset)
    return offset


@pytest.mark.parametrize("name", CONFIGS)
def test_published_configs_over_sparse_files(name, tmp_path):
    if name in SLOW and os.environ.get("WEIGHTCAST_SWEEP") != "all":
        pytest.skip("it has tens of thousands of tensors; WEIGHTCAST_SWEEP=all runs it")
    source = tmp_path / "source"
    source.mkdir()
    write_tokenizer(source)
    write_configs(name, source)
    size = write_sparse(source / "model.safetensors", shapes_of(json.loads((source / "config.json").read_text())))
    try:
        model = weightcast.load(source)
        found, report = weightcast.inspect(model), weightcast.export(model, tmp_path / "out", "hf", dry_run=True)
        plan = weightcast.plan(model, "8xB200")
    finally:
        (source / "model.safetensors").unlink()
    assert plan.recommended or plan.advice
    assert (found.size, found.targets["hf"].verdict) == (size, "exact")
    assert report.size == pytest.approx(size, rel=1e-3)
    if name in PUBLISHED:
        total, active, is_listed = PUBLISHED[name]
        assert (found.parameters / 1e9, found.active_parameters / 1e9) == pytest.approx((total, active), abs=1)
        assert found.trtllm_pytorch_backend == is_listed
