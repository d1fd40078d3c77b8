"""Qwen3-VL, Kimi K2.5, MiniMax M3 and Step 3.7, as the whole models that are published."""

import copy
import json
import shutil
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import weightcast
from support.adapters import randomized
from support.folders import assert_computes, copied, edit_json, edit_tensors
from support.models import IDS, reference_logits, tiny
from support.with_vision import WITH_VISION, with_vision


@pytest.mark.parametrize("case", WITH_VISION)
def test_a_folder_and_a_module_give_the_logits_of_transformers(case):
    source = with_vision(case)
    model = assert_computes(source.path, source.logits())
    assert [warning.code for warning in model.warnings] == ["text-model-only"]
    assert assert_computes(source.module, source.logits()).config == model.config


@pytest.mark.parametrize(
    ("case", "model_type"),
    [
        ("qwen3-vl", "qwen3"),
        ("qwen3-vl-moe", "qwen3_moe"),
        ("kimi-k2.5", "deepseek_v3"),
        ("minimax-m3-vl", "minimax_m3_vl_text"),
    ],
)
def test_transformers_generates_with_the_language_model_alone(case, model_type, tmp_path):
    weightcast.export(with_vision(case).path, tmp_path / "out", "hf", modalities="text", verify=True)
    module, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", attn_implementation="eager", output_loading_info=True
    )
    assert module.config.model_type == model_type and not any(report.values()), report
    assert_computes(with_vision(case).path, reference_logits(module, IDS))


def test_transformers_takes_the_keys_that_are_written_for_step(tmp_path):
    source = with_vision("step-3.7")
    weightcast.export(replace(weightcast.load(source.path), checkpoint=None), tmp_path / "out", "hf", verify=True)
    keys = json.loads((tmp_path / "out" / "config.json").read_text())
    config = AutoConfig.for_model("step3p7", text_config=keys, vision_config=source.module.config.vision_config)
    module = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    module.load_state_dict(source.module.state_dict())
    assert_computes(tmp_path / "out", reference_logits(module, IDS))


def test_the_experts_of_qwen3_vl_are_read_whichever_way_they_lie(tmp_path):
    source = with_vision("qwen3-vl-moe")
    folder = shutil.copytree(source.path, tmp_path / "source")

    def turned(tensors):
        return {name: each.mT if ".experts." in name else each for name, each in tensors.items()}

    edit_tensors(folder / "model.safetensors", turned)
    assert_computes(folder, source.logits())


@pytest.mark.parametrize("case", WITH_VISION)
def test_an_adapter_merges_into_the_language_model(case, tmp_path):
    experts = ["experts.gate_up_proj", "experts.down_proj"] if case != "qwen3-vl" else None
    modules = r".*language_model.*\.(o_proj|q_proj|q_b_proj|g_proj|down_proj)"
    settings = LoraConfig(r=5, target_modules=modules, target_parameters=experts)
    module = randomized(get_peft_model(copy.deepcopy(with_vision(case).module), settings))
    module.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = module(input_ids=torch.tensor([IDS])).logits[0].numpy()
    assert_computes(with_vision(case).path, expected, lora=tmp_path)


def test_gemma_4_with_its_experts_where_vllm_holds_them(tmp_path):
    source = copied(tmp_path, "gemma4-moe")

    def one_by_one(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            stem, stack = name.split(".experts.")[0], tensors.pop(name)
            parts = ("gate", "up") if name.endswith("gate_up_proj") else ("down",)
            for expert, matrices in enumerate(stack):
                for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                    tensors[f"{stem}.moe.experts.{expert}.{part}_proj.weight"] = matrix

    edit_tensors(source / "model.safetensors", one_by_one)
    assert_computes(source, tiny("gemma4-moe").logits())


def test_mimo_7b_is_qwen_2_with_a_layer_that_drafts_tokens(tmp_path):
    source = copied(tmp_path, "qwen2")
    code = {"AutoModelForCausalLM": "modeling_mimo.MiMoForCausalLM"}
    edit_json(source / "config.json", model_type="mimo", architectures=["MiMoForCausalLM"], auto_map=code)
    drafting = "model.mtp_layers.0.token_layernorm.weight"
    edit_tensors(source / "model.safetensors", lambda tensors: tensors | {drafting: tensors["model.norm.weight"]})
    (warning,) = assert_computes(source, tiny("qwen2").logits()).warnings
    assert drafting in warning
