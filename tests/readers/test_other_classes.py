"""Checkpoints whose model type is known, but whose class is not the one that it stands for."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

import weightcast
from support.any_class import IDS, logits, tiny_of
from support.cli import run
from support.folders import assert_computes, copied, edit_json, edit_tensors, refusal
from support.models import HIDDEN, tiny

WEIGHTS = "model.safetensors"


def refusal_of(target, source, tmp_path, *flags):
    result = run("export", target, source, tmp_path / f"refused.{target}", *flags)
    assert result.code == 2, result.err
    return " ".join(result.err.split())


@pytest.mark.parametrize(
    ("case", "code"),
    [
        ("llama", {"AutoModelForCausalLM": "modeling_looped.LoopedForCausalLM"}),
        ("phi3", {"AutoModelForCausalLM": "org/repo--modeling_looped.LoopedForCausalLM"}),
        ("qwen2", {"AutoModel": "modeling_looped.LoopedModel"}),
    ],
)
def test_a_class_of_its_own_is_not_taken_for_its_family(case, code, tmp_path):
    source = copied(tmp_path, case)
    edit_json(source / "config.json", auto_map=code)
    for target in ("gguf", "yalm", "trtllm"):
        message = refusal_of(target, source, tmp_path)
        assert "Looped" in message and "--set auto_map=null" in message
    for target, out in (("yalm", tmp_path / "a.yalm"), ("hf", tmp_path / "plain")):
        assert run("export", target, source, out, "--set", "auto_map=null", "--dtype", "fp32", "--verify").code == 0
        assert_computes(out, tiny(case).logits())
    AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    (source / "modeling_looped.py").write_text("LOOPS = 2\n")
    weightcast.export(source, tmp_path / "own", "hf", verify=True)
    assert (tmp_path / "own" / "modeling_looped.py").exists()


@pytest.mark.parametrize(
    ("case", "code"),
    [
        ("deepseek-v3", {"AutoModel": "m.DeepseekV3Model", "AutoModelForCausalLM": "m.DeepseekV3ForCausalLM"}),
        ("nemotron-h", {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"}),
        ("mpt", {"AutoModelForCausalLM": "mosaicml/mpt-7b--modeling_mpt.MPTForCausalLM"}),
        ("llama", {"AutoTokenizer": ["tokenization.Own", None]}),
    ],
)
def test_code_for_the_familys_own_class_passes(case, code, tmp_path):
    source = copied(tmp_path, case)
    edit_json(source / "config.json", auto_map=code)
    assert not assert_computes(source, tiny(case).logits()).warnings


def as_draft(tensors):
    layer = {name.replace("model.layers.0", "midlayer"): tensors[name] for name in tensors if "layers.0." in name}
    ends = {"fc.weight": torch.randn(HIDDEN, 3 * HIDDEN), "lm_head.weight": torch.randn(7, HIDDEN)}
    return layer | ends | {"d2t": torch.arange(7), "t2d": torch.arange(9) > 1}


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        ("llama", {"architectures": ["LlamaForCausalLMEagle3"]}),
        ("llama", {"draft_vocab_size": 7}),
        ("qwen3", {"architectures": ["DFlashDraftModel"]}),
    ],
)
def test_a_draft_model_goes_to_hf_by_name(case, keys, tmp_path):
    source = copied(tmp_path, case)
    edit_json(source / "config.json", **keys)
    edit_tensors(source / WEIGHTS, as_draft)
    assert not weightcast.export(source, tmp_path / "out", "hf", dtype="bf16", verify=True).warnings
    stored, written = load_file(source / WEIGHTS), load_file(tmp_path / "out" / WEIGHTS)
    assert stored.keys() == written.keys()
    assert torch.equal(written["fc.weight"], stored["fc.weight"].bfloat16())
    assert torch.equal(written["d2t"], stored["d2t"])
    message = refusal_of("gguf", source, tmp_path)
    assert "tensors of its own" in message and "Fetch" not in message


@pytest.mark.parametrize("stated", ["LlamaForCausalLM", "FSDPLlamaForCausalLM", "TunedForCausalLM"])
def test_a_missing_layer_is_missing_in_any_class(stated, tmp_path):
    source = copied(tmp_path)
    edit_json(source / "config.json", architectures=[stated])
    edit_tensors(source / WEIGHTS, lambda t: {name: t[name] for name in t if "layers.1." not in name})
    assert "Fetch the whole checkpoint" in refusal(source, tmp_path)


@pytest.mark.parametrize("case", ["phi", "gptj", "llama"])
def test_a_model_saved_without_its_head(case, tmp_path):
    source = copied(tmp_path, case)
    tiny(case).module.base_model.save_pretrained(source)
    message = refusal_of("yalm", source, tmp_path)
    assert "saved without its language-model head" in message
    assert ("tie_word_embeddings" in message) == (case == "llama")
    weightcast.export(source, tmp_path / "out", "hf", verify=True)
    assert load_file(tmp_path / "out" / WEIGHTS).keys() == load_file(source / WEIGHTS).keys()
    if case == "llama":
        assert run("export", "yalm", source, tmp_path / "a.yalm", "--set", "tie_word_embeddings=true").code == 0


@pytest.mark.parametrize("model_type", ["llava", "idefics3", "smolvlm", "llava_onevision"])
def test_a_wrapper_around_a_known_family_names_the_flag_for_its_text(model_type, tmp_path):
    module = tiny_of(model_type, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[model_type])
    module.save_pretrained(source := tmp_path / "source")
    message = refusal_of("trtllm", source, tmp_path)
    assert "add --modalities text" in message and "Known:" not in message
    flags = ("--modalities", "text", "--dtype", "fp32", "--verify")
    assert run("export", "trtllm", source, tmp_path / "out", *flags).code == 0
    assert_computes(tmp_path / "out", logits(module)[0].numpy(), IDS)
