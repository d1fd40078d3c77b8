"""What a run saved beats the base that --config names: its config, class, tokenizer, stop ids and processor."""

import json
import shutil

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import weightcast
from support.cli import run
from support.models import IDS, reference_logits, tiny
from support.trained import assert_computes, assert_exports, codes, config_file, copy_of, refusal, step_of, written
from support.trainers.common import with_lora

TEMPLATE = "{{ messages[0].content }}!"


@pytest.fixture(scope="module")
def base():
    return tiny("llama").path


@pytest.fixture
def step(tmp_path):
    return step_of(tiny("llama").module.state_dict(), tmp_path / "run" / "step-5")


def exported(source, out, *flags):
    result = run("export", "hf", source, out, "--verify", *flags)
    assert result.code == 0, result.err + result.out
    return out


def lora_step(tmp_path, whole=False):
    module = with_lora(AutoModelForCausalLM.from_pretrained(tiny("llama").path), tmp_path / "adapter")
    tensors = {name: each for name, each in module.state_dict().items() if whole or "lora_" in name}
    step = step_of(tensors, tmp_path / "lora" / "step-5")
    shutil.copy(tmp_path / "adapter" / "adapter_config.json", step)
    return step


@pytest.mark.parametrize("home", [".", "huggingface", ".."])
def test_the_runs_config_is_used(base, step, home, tmp_path):
    trained = tiny("llama", rope_theta=77.0)
    (step / home).mkdir(exist_ok=True)
    shutil.copy(trained.path / "config.json", step / home)
    assert codes(assert_computes(step, trained.path, config=base)) == ["config-from-run"]
    assert_computes(step, base, config=base, overrides={"rope_theta": 5000})
    module = AutoModelForCausalLM.from_pretrained(exported(step, tmp_path / "out", "--config", base))
    assert abs(reference_logits(module, IDS) - trained.logits()).max() < 1e-4


def test_the_config_of_a_run_that_is_known_by_name_is_used(base, step, tmp_path):
    other = copy_of(base, tmp_path)
    config_file(base, tmp_path, model_type="unheard_of", gain=1).replace(other / "config.json")
    config_file(other, tmp_path, gain=2).replace(step / "config.json")
    (other / "LICENSE").write_text("Terms")
    assert "gain is 2, not 1" in assert_exports(step, base, tmp_path / "out", "--config", other)
    assert written(tmp_path / "out")["gain"] == 2 and (tmp_path / "out" / "LICENSE").exists()


def test_a_scripts_own_settings_are_no_config(base, step):
    (step.parent / "config.json").write_text('{"learning_rate": 0.1}')
    assert not assert_computes(step, base, config=base).warnings


def test_a_run_of_only_a_lora_keeps_its_config(base, tmp_path):
    step, trained = lora_step(tmp_path), tiny("llama", rope_theta=77.0).path
    shutil.copy(trained / "config.json", step)
    assert "as the source, and its base to --config" in refusal(base, "--lora", step)
    assert_computes(step, trained, tmp_path / "adapter", config=base)


def save_whole_tokenizer(base, folder):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)


SAVERS = {
    "whole": save_whole_tokenizer,
    "template": lambda base, folder: (folder / "chat_template.jinja").write_text(TEMPLATE),
    "settings": lambda base, folder: (folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": TEMPLATE})
    ),
}


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("base_has_template_file", [False, True])
def test_the_runs_chat_template_is_used(base, step, saver, base_has_template_file, tmp_path):
    base = copy_of(base, tmp_path)
    if base_has_template_file:
        (base / "chat_template.jinja").write_text("the base's")
    SAVERS[saver](base, step)
    tokenizer = AutoTokenizer.from_pretrained(exported(step, tmp_path / "out", "--config", base))
    assert tokenizer.chat_template == TEMPLATE == weightcast.load(step, config=base).tokenizer.chat_template
    assert tokenizer.bos_token == "<|im_start|>"
    assert weightcast.load(step, config=base, tokenizer=base).tokenizer.chat_template != TEMPLATE


def test_the_end_token_of_the_runs_tokenizer_stops_generation(base, step, tmp_path):
    save_whole_tokenizer(base, step.parent)
    out = exported(step, tmp_path / "out", "--config", base)
    assert AutoTokenizer.from_pretrained(out).convert_tokens_to_ids("<|done|>") in stop_ids(out)


def test_tokens_that_the_run_added_reach_the_bases_vocabulary(base, step, tmp_path):
    (step / "added_tokens.json").write_text('{"<tool>": 320}')
    tokenizer = AutoTokenizer.from_pretrained(exported(step, tmp_path / "out", "--config", base))
    assert tokenizer.encode("<tool>", add_special_tokens=False) == [320]


def stop_ids(folder):
    ids = GenerationConfig.from_pretrained(folder).eos_token_id
    return set(ids) if isinstance(ids, list) else {ids}


@pytest.mark.parametrize("model_type", ["llama", "unheard_of"])
@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_the_runs_stop_ids_are_used(base, step, model_type, file, tmp_path):
    base = copy_of(base, tmp_path)
    config_file(base, tmp_path, model_type=model_type).replace(base / "config.json")
    (step / file).write_text(json.dumps(written(base, file) | {"eos_token_id": [2, 7]}))
    assert stop_ids(exported(step, tmp_path / "out", "--config", base)) == {2, 7}
    assert stop_ids(exported(step, tmp_path / "set", "--config", base, "--set", "eos_token_id=[2,9]")) == {2, 9}


@pytest.mark.parametrize("way", ["whole", "alone", "--lora"])
def test_a_lora_runs_text_files_are_used(base, way, tmp_path):
    step = lora_step(tmp_path, whole=way == "whole")
    (step / "generation_config.json").write_text('{"eos_token_id": [2, 7], "do_sample": true, "temperature": 0.3}')
    (step / "chat_template.jinja").write_text(TEMPLATE)
    source, flags = (base, ["--lora", step]) if way == "--lora" else (step, ["--config", base])
    out = exported(source, tmp_path / "out", *flags)
    assert stop_ids(out) == {2, 7} and GenerationConfig.from_pretrained(out).temperature == 0.3
    assert AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE


def test_the_runs_processor_is_used(base, step, tmp_path):
    base = copy_of(base, tmp_path)
    config_file(base, tmp_path, model_type="unheard_of").replace(base / "config.json")
    for folder, size in ((base, 224), (step, 448)):
        (folder / "preprocessor_config.json").write_text(json.dumps({"size": size}))
    assert written(exported(step, tmp_path / "out", "--config", base), "preprocessor_config.json") == {"size": 448}


@pytest.mark.parametrize(
    ("case", "class_name", "labels"),
    [
        ("llama", "LlamaForSequenceClassification", 1),
        ("llama-tied", "LlamaForSequenceClassification", 3),
        ("qwen3", "Qwen3ForTokenClassification", 1),
        ("gpt2", "GPT2ForSequenceClassification", 2),
        ("llama", "LlamaModel", 2),
    ],
)
def test_a_run_with_another_head_keeps_its_class(case, class_name, labels, tmp_path):
    base = tiny(case).path
    module = getattr(transformers, class_name).from_pretrained(base, num_labels=labels).eval()
    step = step_of(module.state_dict(), tmp_path / "step-5")
    out = exported(step, tmp_path / "out", "--config", base)
    assert written(out)["architectures"] == [class_name]
    loaded, report = type(module).from_pretrained(out, output_loading_info=True)
    assert not any(report.values()), report
    torch.testing.assert_close(loaded(torch.tensor([IDS]))[0], module(torch.tensor([IDS]))[0])
    assert run("export", "gguf", step, tmp_path / "m.gguf", "--config", base).code == 2


def test_a_head_of_no_known_class_asks_for_the_class(base, tmp_path):
    tensors = tiny("llama").module.state_dict()
    tensors["value_head.weight"] = tensors.pop("lm_head.weight")[:1].clone()
    step, setting = step_of(tensors, tmp_path / "step-5"), 'architectures=["MyRewardModel"]'
    assert setting in refusal(step, "--config", base)
    out = exported(step, tmp_path / "out", "--config", base, "--set", setting)
    assert weightcast.load(out).tensors.keys() == tensors.keys()


def test_the_class_that_fsdp_makes_is_not_written(base, step, tmp_path):
    config_file(base, tmp_path, architectures=["FSDPLlamaForCausalLM"]).replace(step / "config.json")
    assert written(exported(step, tmp_path / "out"))["architectures"] == ["LlamaForCausalLM"]


@pytest.mark.parametrize("inside", ["actor/model/huggingface", "actor/huggingface"])
@pytest.mark.parametrize("level", ["run", "run/global_step_3", "run/global_step_3/actor"])
def test_verls_megatron_steps_hold_a_hugging_face_folder(base, inside, level, tmp_path):
    model = shutil.copytree(base, tmp_path / "run" / "global_step_3" / inside)
    step_of({"optimizer.exp_avg": torch.ones(3)}, model.parent / "dist_ckpt")
    assert_exports(tmp_path / level, base, tmp_path / "out", "--verify")
    assert_exports(tmp_path / level, base, tmp_path / "again", "--config", base)
