"""Adapters whose modules are not the matrices that the base stores, and adapters that are not whole."""

import copy
import re
import shutil

import gguf
import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

import weightcast
from support.adapters import adapted, randomized
from support.any_class import quiet, tiny_of
from support.cli import run
from support.folders import assert_computes, copied, edit_json, edit_tensors, refusal
from support.models import IDS, reference_logits, tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def saved(folder, case="llama", **settings):
    model = adapted(case, **settings)
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder, reference_logits(model, IDS)


def remove(folder, pattern):
    edit_tensors(folder / WEIGHTS, lambda t: {name: t[name] for name in t if not re.search(pattern, name)})


@pytest.mark.parametrize(
    ("case", "settings", "gone", "way_out"),
    [
        ("llama", {}, r"layers\.1\.", {"layers_to_transform": [0]}),
        ("llama", {"target_modules": r".*\.[qv]_proj"}, r"layers\.0\.", {"exclude_modules": r".*\.0\..*"}),
        ("llama", {}, "v_proj", {"exclude_modules": ["v_proj"]}),
        ("llama", {}, r"1\.mlp\.up_proj", {"exclude_modules": ["1.mlp.up_proj"]}),
        ("gpt2", {"fan_in_fan_out": True}, r"h\.1\.", {"layers_to_transform": 0}),
        ("mixtral", {}, r"1\.mlp\.experts", {"exclude_modules": ["1.mlp.experts"]}),
    ],
)
def test_an_adapter_that_lacks_what_its_config_adapts(case, settings, gone, way_out, tmp_path):
    model = adapted(case, **settings)
    for name, parameter in model.named_parameters():
        parameter.data *= not ("lora_B" in name and re.search(gone, name))
    model.save_pretrained(folder := tmp_path / "adapter")
    remove(folder, gone)
    message = refusal(tiny(case).path, tmp_path, "--lora", folder)
    assert re.search(rf"lacks weights for the layers \d.*{gone}.*{next(iter(way_out))}", message)
    edit_json(folder / CONFIG, **way_out)
    assert_computes(tiny(case).path, reference_logits(model, IDS), lora=folder)


def test_an_adapter_that_was_trained_on_some_layers_is_whole(tmp_path):
    folder, expected = saved(tmp_path, target_modules=["q_proj", "no_such_module"], layers_to_transform=[1])
    assert_computes(tiny().path, expected, lora=folder)


def test_stored_layers_that_transformers_does_not_load_need_no_lora(tmp_path):
    source = copied(tmp_path, "deepseek-v3")
    drafting = f"layers.{tiny('deepseek-v3').module.config.num_hidden_layers}."
    edit_json(source / "config.json", num_nextn_predict_layers=1)
    edit_tensors(source / "model.safetensors", lambda t: t | {n.replace("layers.1.", drafting): t[n] for n in t})
    folder, expected = saved(tmp_path / "adapter", "deepseek-v3", target_modules=["o_proj"])
    assert_computes(source, expected, lora=folder)


def test_an_adapter_that_lacks_a_module_which_it_trained_whole(tmp_path):
    folder, _ = saved(tmp_path / "adapter", modules_to_save=["lm_head"])
    remove(folder, "lm_head")
    assert "lacks lm_head" in refusal(tiny().path, tmp_path, "--lora", folder)
    edit_json(folder / CONFIG, modules_to_save=None)
    weightcast.load(tiny().path, lora=folder)


@pytest.mark.parametrize("targets", [["q_proj"], ["embed_tokens"]])
def test_an_untrained_adapter_is_named(targets, tmp_path):
    get_peft_model(copy.deepcopy(tiny().module), LoraConfig(target_modules=targets)).save_pretrained(tmp_path / "a")
    report = weightcast.export(tiny().path, tmp_path / "out", "hf", lora=tmp_path / "a")
    assert [warning.code for warning in report.warnings] == ["lora-alpha-zero"]
    assert "factor of zeros" in refusal(tiny().path, tmp_path, "--lora", tmp_path / "a", "--strict")


def gpt_oss_by_expert(experts, expert):
    yield f"gate_up_projs.{expert}", experts.gate_up_proj[expert].T
    yield f"down_projs.{expert}", experts.down_proj[expert].T


def gpt_oss_apart(experts, expert):
    yield f"{expert}.gate_proj", experts.gate_up_proj[expert].T[::2]
    yield f"{expert}.up_proj", experts.gate_up_proj[expert].T[1::2]


def llama4_apart(experts, expert):
    yield f"{expert}.up_proj", experts.gate_up_proj[expert].T.chunk(2)[1]
    yield f"{expert}.down_proj", experts.down_proj[expert].T


def mixtral_apart(experts, expert):
    yield from zip((f"{expert}.w1", f"{expert}.w3"), experts.gate_up_proj[expert].chunk(2), strict=True)
    yield f"{expert}.w2", experts.down_proj[expert]


@pytest.mark.parametrize(
    ("case", "linears", "layout"),
    [
        ("gpt-oss", gpt_oss_by_expert, "hf"),
        ("gpt-oss", gpt_oss_by_expert, "yalm"),
        ("gpt-oss", gpt_oss_apart, "hf"),
        ("llama4", llama4_apart, "hf"),
        ("mixtral", mixtral_apart, "hf"),
    ],
)
def test_a_module_for_each_expert_on_a_base_that_stacks_them(case, linears, layout, tmp_path):
    """`linears` gives each expert's linear layers as views of the stack, which peft then adapts and merges."""
    module, factors = copy.deepcopy(tiny(case).module).requires_grad_(False), {}
    source = copied(tmp_path, case)
    module.save_pretrained(source, save_original_format=False)
    for name, experts in module.named_modules():
        for expert in range(len(experts.down_proj)) if name.endswith(".experts") else ():
            for part, view in linears(experts, expert):
                alone = torch.nn.Sequential(torch.nn.Linear(*view.T.shape, bias=False))
                alone[0].weight.data.copy_(view)
                wrapped = randomized(get_peft_model(alone, LoraConfig(r=3, lora_alpha=7, target_modules=["0"])))
                for side in ("lora_A", "lora_B"):
                    factors[f"base_model.model.{name}.{part}.{side}.weight"] = getattr(alone[0], side).default.weight
                view.copy_(wrapped.merge_and_unload()[0].weight)
    (folder := tmp_path / "adapter").mkdir()
    save_file(factors, folder / WEIGHTS)
    edit_json(folder / CONFIG, peft_type="LORA", r=3, lora_alpha=7)
    expected = reference_logits(module, IDS)
    assert np.abs(expected - tiny(case).logits()).max() > 0.02
    if layout == "yalm":
        weightcast.export(source, source := tmp_path / "base.yalm", "yalm", dtype="fp32")
    weightcast.export(source, tmp_path / "out", "hf", lora=folder, verify=True)
    assert_computes(tmp_path / "out", expected)


@pytest.mark.parametrize(
    ("model_type", "saved_whole"), [("kimi_k25", ["norm1", "pos_emb"]), ("qianfan_ocr", None), ("ovis2_5", None)]
)
def test_a_tower_that_is_renamed_cut_and_reordered_on_loading(model_type, saved_whole, tmp_path):
    with quiet():
        module = tiny_of(model_type, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[model_type])
        module.save_pretrained(tmp_path / "base")
        settings = LoraConfig(
            r=2, target_modules="all-linear", bias="all" if saved_whole else "lora_only", modules_to_save=saved_whole
        )
        model = randomized(get_peft_model(module, settings))
        model.save_pretrained(tmp_path / "adapter")
        weightcast.export(tmp_path / "base", tmp_path / "out", "hf", lora=tmp_path / "adapter", verify=True)
        merged = type(module).from_pretrained(tmp_path / "out")
    torch.testing.assert_close(merged.state_dict(), model.merge_and_unload().state_dict(), atol=1e-5, rtol=1e-4)


def as_gguf(folder, file, architecture, alpha=12.0, heads=None, **keys):
    """A PEFT adapter under the gguf package's names. `heads` reorders q and k, whose pairs llama keeps side by side."""
    kind = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
    names, writer = gguf.get_tensor_name_map(kind, 8), gguf.GGUFWriter(file, architecture)
    for key, value in ({"general.type": "adapter", "adapter.type": "lora"} | keys).items():
        writer.add_string(key, value)
    writer.add_float32("adapter.lora.alpha", alpha)
    for name, tensor in load_file(folder / WEIGHTS).items():
        module, side = re.fullmatch(r"base_model\.model\.(.*)\.lora_(?:embedding_)?([AB])(?:\.weight)?", name).groups()
        if side == "B" and (count := (heads or {}).get(module.rpartition(".")[2])):
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
        tensor = tensor.T if name.endswith("embedding_A") else tensor
        tensor = tensor * 12 / 5 if side == "B" and not alpha else tensor
        writer.add_tensor(f"{names.get_name(module)}.weight.lora_{side.lower()}", tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def llama_heads():
    config = tiny().module.config
    return {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}


@pytest.mark.parametrize(
    ("case", "architecture", "settings", "alpha"),
    [
        ("llama", "llama", {}, 12),
        ("llama", "llama", {"target_modules": ["k_proj", "lm_head"]}, 0),
        ("llama-tied", "llama", {"target_modules": ["embed_tokens", "v_proj"]}, 12),
        ("qwen2", "qwen2", {}, 12),
        ("phi3", "phi3", {}, 12),
        ("gpt2", "gpt2", {"fan_in_fan_out": True}, 12),
    ],
)
def test_a_gguf_adapter_is_merged_as_peft_merges_its_original(case, architecture, settings, alpha, tmp_path):
    folder, expected = saved(tmp_path / "peft", case, **settings)
    file = as_gguf(folder, tmp_path / "lora.gguf", architecture, alpha, llama_heads() if "llama" in case else None)
    weightcast.export(tiny(case).path, tmp_path / "out", "hf", lora=file, verify=True)
    assert_computes(tmp_path / "out", expected)


def test_a_gguf_adapter_on_a_gguf_base_in_a_folder_or_beside_another_adapter(tmp_path):
    folder, expected = saved(tmp_path / "peft")
    weightcast.export(tiny().path, base := tmp_path / "base.gguf", "gguf", dtype="fp32")
    (alone := tmp_path / "alone").mkdir()
    file = as_gguf(folder, alone / "lora.gguf", "llama", heads=llama_heads())
    assert_computes(base, expected, lora=alone)
    other, _ = saved(tmp_path / "other", target_modules=["v_proj"])
    assert_computes(base, expected, lora=shutil.copy(file, other))
    assert "no LoRA adapter" in refusal(tiny().path, tmp_path, "--lora", base)
    assert "this file to --lora" in refusal(file, tmp_path)
    assert run("export", "hf", base, tmp_path / "out", "--lora", file, "--verify").code == 0


def test_gguf_adapters_that_cannot_be_merged(tmp_path):
    folder, _ = saved(tmp_path / "peft")
    invoked = as_gguf(folder, tmp_path / "a.gguf", "llama", **{"adapter.alora.invocation_tokens": "5"})
    assert "invocation tokens" in refusal(tiny().path, tmp_path, "--lora", invoked)
    whole = as_gguf(folder, tmp_path / "b.gguf", "llama")
    assert "does not find in this base" in refusal(tiny("gpt2").path, tmp_path, "--lora", whole)
    remove(folder, "q_proj.lora_B")
    assert "no pair of factors" in refusal(
        tiny().path, tmp_path, "--lora", as_gguf(folder, tmp_path / "c.gguf", "llama")
    )
