"""What lies beside an adapter beats its base's, and no adapter beside a model is passed over."""

import json
import re
import shlex
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.image_processing_base import ImageProcessingMixin

import weightcast
from support import any_class
from support.adapters import adapted, randomized
from support.any_class import logits, tiny_of
from support.cli import run
from support.folders import assert_computes, copied, edit_json, refusal
from support.models import HIDDEN, IDS, reference_logits, tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TEMPLATE = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
CHAT = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def tuned():
    return adapted("llama", target_modules=["q_proj", "v_proj"])


@pytest.fixture
def adapter(tuned, tmp_path):
    tuned.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize("name", ["", "config.json"])
def test_a_folders_own_adapter_is_not_dropped_for_another(name, tuned, adapter, tmp_path):
    source = copied(tmp_path)
    tuned.save_pretrained(source)
    message = refusal(source / name, tmp_path, "--lora", adapter)
    own = shlex.split(re.search(r"add (--lora \S+) before any other", " ".join(message.split()))[1])
    assert run("export", "hf", source / name, tmp_path / "both", *own, "--lora", adapter).code == 0
    once = AutoModelForCausalLM.from_pretrained(tiny().path)
    once = PeftModel.from_pretrained(once, source).merge_and_unload()
    assert_computes(tmp_path / "both", reference_logits(PeftModel.from_pretrained(once, adapter), IDS))
    assert_computes(source / "model.safetensors", reference_logits(tuned, IDS), lora=adapter)


@pytest.mark.parametrize("target", ["gguf", "yalm"])
def test_a_model_in_one_file_has_no_adapter_of_its_own(target, adapter, tmp_path):
    for file in (tmp_path / f"model.{target}", adapter / f"model.{target}"):
        weightcast.export(tiny().path, file, target)
        assert "adapter-not-merged" not in [warning.code for warning in weightcast.load(file).warnings]


@pytest.mark.parametrize("count", [1, 2])
def test_merging_repeats_no_warning(count, adapter, tmp_path):
    source = copied(tmp_path)
    context = tiny().module.config.max_position_embeddings
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": context, "rope_theta": 1e4}
    edit_json(source / "config.json", rope_parameters=yarn)
    assert [each.code for each in weightcast.load(source, lora=[adapter] * count).warnings] == ["yarn-context"]


@pytest.mark.parametrize("target", ["hf", "trtllm", "gguf"])
@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_an_adapters_template_needs_no_vocabulary_beside_it(file, target, adapter, tmp_path):
    (adapter / file).write_text(TEMPLATE if file.endswith("jinja") else json.dumps({"chat_template": TEMPLATE}))
    source, out = copied(tmp_path), tmp_path / f"out.{target}"
    (source / "chat_template.jinja").write_text("the base's")
    weightcast.export(source, out, target, lora=adapter, verify=True)
    assert weightcast.load(out).tokenizer.chat_template == TEMPLATE
    if target != "gguf":
        assert AutoTokenizer.from_pretrained(out).apply_chat_template(CHAT, tokenize=False) == "[a]"


def save_image_settings(folder, side, is_nested):
    values = {"image_processor_type": "CLIPImageProcessor", "crop_size": {"height": side, "width": side}}
    if is_nested:
        edit_json(folder / "processor_config.json", image_processor=values, patch_size=4)
    else:
        edit_json(folder / "preprocessor_config.json", **values)


@pytest.mark.parametrize("base_is_nested", [False, True])
@pytest.mark.parametrize("own_is_nested", [False, True])
def test_an_adapters_image_settings_beat_the_bases(own_is_nested, base_is_nested, adapter, tmp_path):
    source, out = copied(tmp_path), tmp_path / "out"
    save_image_settings(source, 224, base_is_nested)
    save_image_settings(adapter, 448, own_is_nested)
    weightcast.export(source, out, "hf", lora=adapter, verify=True)
    assert ImageProcessingMixin.get_image_processor_dict(out)[0]["crop_size"]["height"] == 448
    assert not any('"height": 224' in file.read_text() for file in out.glob("*processor_config.json"))
    if base_is_nested:
        assert json.loads((out / "processor_config.json").read_text())["patch_size"] == 4


def save_modules(folder, width):
    """As sentence-transformers does. It leaves the folder of Normalize empty, so a download lacks it."""
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    for name in ("1_Pooling", "2_Dense"):
        (folder / name).mkdir()
        edit_json(folder / name / "config.json", out_features=width)
    save_file({"linear.weight": torch.randn(width, HIDDEN)}, folder / "2_Dense" / "model.safetensors")
    edit_json(folder / "config_sentence_transformers.json", prompts={"query": str(width)})
    edit_json(folder / "sentence_bert_config.json", max_seq_length=width)


@pytest.mark.parametrize("base_has_its_own", [False, True])
def test_an_embedding_adapters_modules_reach_the_export(base_has_its_own, tuned, adapter, tmp_path):
    source, out = copied(tmp_path), tmp_path / "out"
    save_modules(adapter, 8)
    if base_has_its_own:
        save_modules(source, 16)
    weightcast.export(source, out, "hf", lora=adapter, verify=True)
    saved = [file for file in adapter.rglob("*.*") if not file.name.startswith(("adapter_", "README"))]
    assert len(saved) == 6
    assert all((out / file.relative_to(adapter)).read_bytes() == file.read_bytes() for file in saved)
    merged = AutoModelForCausalLM.from_pretrained(out)
    assert reference_logits(merged, IDS) == pytest.approx(reference_logits(tuned, IDS), abs=3e-4)
    result = run("export", "yalm", source, tmp_path / "a.yalm", "--lora", adapter)
    assert (result.code, "an embedding model" in result.err) == (2, True)


def test_embedding_modules_that_cannot_travel(adapter, tmp_path):
    save_modules(adapter, 8)
    weightcast.export(tiny().path, tmp_path / "base.gguf", "gguf")
    assert "base's Hugging Face folder" in refusal(tmp_path / "base.gguf", tmp_path, "--lora", adapter)
    shutil.rmtree(adapter / "2_Dense")
    assert "lists 2_Dense, which is not there" in refusal(tiny().path, tmp_path, "--lora", adapter)


def test_the_config_that_an_adapter_was_trained_with_is_not_passed_over(tuned, adapter, tmp_path):
    shutil.copy(tiny().path / "config.json", adapter)
    edit_json(adapter / "config.json", use_cache=False, pad_token_id=3)
    weightcast.load(tiny().path, lora=adapter, overrides={"rope_theta": 777})
    edit_json(adapter / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 777})
    assert re.search("777.*--set KEY=VALUE", refusal(tiny().path, tmp_path, "--lora", adapter))
    assert run("export", "hf", tiny().path, tmp_path / "out", "--lora", adapter, "--set", "rope_theta=777").code == 0
    (adapter / "config.json").unlink()
    assert_computes(tiny().path, reference_logits(tuned, IDS), lora=adapter)


def test_a_language_model_alone_takes_the_adapter_of_the_model_with_vision(tmp_path):
    module = tiny_of("gemma3", "Gemma3ForConditionalGeneration")
    module.save_pretrained(tmp_path / "whole")
    model = randomized(get_peft_model(module, LoraConfig(target_modules=["q_proj"])))
    model.save_pretrained(tmp_path / "adapter")
    weightcast.export(tmp_path / "whole", tmp_path / "text", "hf", modalities="text")
    expected = logits(model)[0].numpy()
    merged = assert_computes(tmp_path / "text", expected, any_class.IDS, lora=tmp_path / "adapter")
    assert [warning.code for warning in merged.warnings] == ["adapter-left-out"]
