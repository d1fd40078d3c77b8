"""Checkpoints whose tensors are not named, arranged or typed as a plain weight of their config is."""

import functools
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import weightcast
from support.any_class import WRAPPERS, logits, tiny_of
from support.cli import run
from support.folders import copied, edit_json, edit_tensors, refusal
from support.models import tiny

WEIGHTS = "model.safetensors"
module_of = functools.cache(lambda model_type: tiny_of(model_type, WRAPPERS.get(model_type)))


def saved(tmp_path, model_type):
    module_of(model_type).save_pretrained(tmp_path / "source")
    return tmp_path / "source"


def rename(folder, old, new):
    edit_tensors(folder / WEIGHTS, lambda tensors: {name.replace(old, new, 1): t for name, t in tensors.items()})


def assert_is_text_model_of(model_type, folder):
    text, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    torch.testing.assert_close(logits(text), logits(module_of(model_type)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["gemma4", "gemma3", "llama4", "llava"])
def test_a_text_config_over_a_wrappers_names(model_type, tmp_path):
    source = saved(tmp_path, model_type)
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config["text_config"]))
    weightcast.export(source, tmp_path / "out", "hf", verify=True)
    assert_is_text_model_of(model_type, tmp_path / "out")


def test_a_wrappers_config_over_a_language_model_alone(tmp_path):
    source = saved(tmp_path, "gemma3")
    edit_tensors(source / WEIGHTS, lambda tensors: {name: t for name, t in tensors.items() if "language" in name})
    weightcast.export(source, tmp_path / "out", "hf")
    assert_is_text_model_of("gemma3", tmp_path / "out")
    assert weightcast.verify(tmp_path / "out").ok


@pytest.mark.parametrize(
    ("model_type", "old", "new"),
    [
        ("qwen3_5", "model.visual.", "model.language_model.visual."),
        ("qwen3_5", "model.language_model.", "model.language_model.language_model.language_model."),
        ("qwen3_5", "model.language_model.", "model."),
        ("qwen3_vl", "model.visual.", "model.language_model.visual."),
        ("gemma3", "vision_tower.", "language_model.model.vision_tower."),
    ],
)
def test_a_misplaced_part_is_put_back(model_type, old, new, tmp_path):
    source = saved(tmp_path, model_type)
    expected, depth = load_file(source / WEIGHTS), weightcast.load(source).depth
    rename(source, old, new)
    assert load_file(source / WEIGHTS).keys() != expected.keys()
    assert weightcast.export(source, tmp_path / "out", "hf", verify=True).depth == depth
    torch.testing.assert_close(load_file(tmp_path / "out" / WEIGHTS), expected, atol=0, rtol=0)


def convert_for_mlx(folder):
    tensors = {}
    for name, tensor in load_file(folder / WEIGHTS).items():
        tensor = tensor.movedim(1, -1) if tensor.ndim > 2 else tensor
        tensors[name.replace("model.language_model.", "language_model.model.")] = tensor.contiguous()
    save_file(tensors, folder / WEIGHTS, {"format": "mlx"})
    return folder


@pytest.mark.parametrize("model_type", ["qwen3_5", "mamba"])
def test_a_model_that_mlx_rearranged_is_named(model_type, tmp_path):
    source = convert_for_mlx(saved(tmp_path, model_type))
    assert "converted for MLX" in refusal(source, tmp_path)
    assert "converted for MLX" in run("export", "gguf", source, tmp_path / "a.gguf").err


def test_what_mlx_left_as_it_was_is_exported(tmp_path):
    source = convert_for_mlx(saved(tmp_path, "gemma3"))
    assert "--modalities text" in refusal(source, tmp_path)
    weightcast.export(source, tmp_path / "text", "hf", modalities="text")
    assert_is_text_model_of("gemma3", tmp_path / "text")
    llama = convert_for_mlx(shutil.copytree(tiny().path, tmp_path / "llama"))
    assert weightcast.export(llama, tmp_path / "out", "hf", verify=True).verified


@pytest.mark.parametrize("is_stated", [False, True])
def test_the_config_says_whether_the_stored_head_is_tied(is_stated, tmp_path):
    source = copied(tmp_path)
    tensors = load_file(source / WEIGHTS)
    if not is_stated:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    torch.save(tensors, source / "pytorch_model.bin")
    (source / WEIGHTS).unlink()
    edit_json(source / "config.json", tie_word_embeddings=is_stated)
    weightcast.export(source, tmp_path / "out", "hf", verify=True)
    module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert module.config.tie_word_embeddings != is_stated
    assert torch.equal(module.lm_head.weight, tensors["lm_head.weight"])


def test_a_cast_leaves_stored_buffers_alone(tmp_path):
    source, module = saved(tmp_path, "minimax"), module_of("minimax")
    edit_tensors(source / WEIGHTS, lambda tensors: tensors | {"stem.running_var": torch.rand(4)})
    weightcast.export(source, tmp_path / "out", "hf", dtype="bf16")
    kept = {name for name, tensor in load_file(tmp_path / "out" / WEIGHTS).items() if tensor.dtype == torch.float32}
    assert kept == {name for name, _ in module.named_buffers() if name in module.state_dict()} | {"stem.running_var"}


@pytest.mark.parametrize("class_name", ["BertModel", "BertForSequenceClassification"])
def test_inspect_finds_no_lm_head_in_an_encoder(class_name, tmp_path):
    tiny_config = transformers.BertConfig(vocab_size=8, hidden_size=8, num_attention_heads=1, num_hidden_layers=1)
    getattr(transformers, class_name)(tiny_config).save_pretrained(tmp_path)
    found = weightcast.inspect(tmp_path)
    assert "lm_head" not in found.parts and "mlp" in found.parts and not found.tied


def test_an_earlier_export_without_vision_verifies_and_is_not_up_to_date(tmp_path):
    source, out = saved(tmp_path, "gemma3"), tmp_path / "out"
    weightcast.export(source, out, "hf", modalities="text")
    manifest = json.loads((out / "weightcast.json").read_text())
    del manifest["job"]["options"]["form"]
    manifest["job"]["options"]["modalities"] = None
    (out / "weightcast.json").write_text(json.dumps(manifest))
    assert weightcast.verify(out).ok
    assert weightcast.export(source, out, "hf", skip_unchanged=True, force=True).status == "written"
    assert any("vision_tower" in name for name in load_file(out / WEIGHTS))


@pytest.mark.parametrize("overrides", [{"rope_theta": 77.0}, {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}])
def test_a_setting_in_the_older_spelling_reaches_a_folder_that_keeps_its_keys(overrides, tmp_path):
    source = copied(tmp_path)
    edit_json(source / "config.json", trained_by="me")
    model = weightcast.load(source, overrides=overrides)
    weightcast.export(model, tmp_path / "out", "hf")
    assert weightcast.load(tmp_path / "out").config == model.config != weightcast.load(source).config
