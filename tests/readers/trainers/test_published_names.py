"""A run has transformers' names in memory, and lacks what transformers never loads. Its export has neither fault."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

import weightcast
from support.any_class import quiet, tiny_of
from support.folders import assert_computes
from support.models import tiny
from support.trained import assert_exports, refusal, step_of, weights_in, written
from weightcast.canonical.checkpoint import text_section
from weightcast.runtime_formats.trainers.boxes import from_parts
from weightcast.tensors.compose import from_array


def trained(model_type, tmp_path, **changes):
    """A module whose weights have all moved from those of `tmp_path/base`, and are saved in `tmp_path/trained`."""
    module = tiny_of(model_type, **changes)
    with quiet():
        module.save_pretrained(tmp_path / "base")
        for tensor in module.parameters():
            tensor.data += torch.randn(tensor.shape) * 0.05
        module.save_pretrained(tmp_path / "trained")
    return module


@pytest.mark.parametrize("config", ["base", "base/config.json"])
@pytest.mark.parametrize("model_type", ["ernie4_5_moe", "minimax", "phimoe", "glm4_moe", "jamba"])
def test_a_mixture_gets_its_published_names(model_type, config, tmp_path):
    step = step_of(trained(model_type, tmp_path).state_dict(), tmp_path / "step-1")
    assert_exports(step, tmp_path / "trained", tmp_path / "out", "--config", tmp_path / config, "--verify")


@pytest.mark.parametrize("model_type", ["kimi_linear", "olmo_hybrid", "deepseek_v4", "hy_v3", "qwen3_5_moe_text"])
def test_the_base_shows_the_names_of_any_other_part(model_type, tmp_path):
    step = step_of(trained(model_type, tmp_path).state_dict(), tmp_path / "step-1")
    assert_exports(step, tmp_path / "trained", tmp_path / "out", "--config", tmp_path / "base")


@pytest.mark.parametrize(
    "case", ["glm-5", "deepseek-v4", "minimax-m2", "minimax-m3", "mimo-v2", "nemotron-3-latent", "qwen4-exp"]
)
def test_a_run_of_a_modelled_family_needs_only_its_config(case, tmp_path):
    source = tiny(case)
    step = step_of(source.module.state_dict(), tmp_path / "step-1")
    weightcast.export(step, tmp_path / "out", "hf", config=source.path / "config.json", verify=True)
    assert_computes(tmp_path / "out", source.logits())


def test_a_tower_that_loading_cuts_and_reorders_is_put_together_again(tmp_path):
    module = trained("kimi_k25", tmp_path, class_name="Kimi_K25ForConditionalGeneration")
    step = step_of(module.state_dict(), tmp_path / "step-1")
    assert_exports(step, tmp_path / "trained", tmp_path / "out", "--config", tmp_path / "base")


def test_a_module_in_memory_gets_its_published_names_and_no_draft_count(tmp_path):
    module = trained("ernie4_5_moe", tmp_path, num_nextn_predict_layers=1)
    weightcast.export(module, tmp_path / "out", "hf")
    torch.testing.assert_close(weights_in(tmp_path / "out"), weights_in(tmp_path / "trained"), rtol=0, atol=0)
    assert written(tmp_path / "out")["num_nextn_predict_layers"] == 0


@pytest.mark.parametrize("text_only", [False, True])
def test_a_wrapper_gets_the_draft_layers_and_the_tower_that_its_run_never_loaded(text_only, tmp_path):
    module = trained("qwen3_5", tmp_path, class_name="Qwen3_5ForConditionalGeneration")
    base, config = tmp_path / "base", written(tmp_path / "base")
    config["text_config"]["mtp_num_hidden_layers"] = 1
    (base / "config.json").write_text(json.dumps(config))
    frozen = weights_in(base) | {"mtp.fc.weight": torch.randn(32, 64)}
    save_file(frozen, base / "model.safetensors", {"format": "pt"})
    tensors, moved = module.state_dict(), weights_in(tmp_path / "trained")
    if text_only:
        tensors = {name.replace("language_model.", ""): each for name, each in tensors.items() if "visual" not in name}
        moved = {name: each for name, each in moved.items() if "visual" not in name}
    step = step_of(tensors, tmp_path / "step-1")
    weightcast.export(step, tmp_path / "out", "hf", config=base, verify=True)
    torch.testing.assert_close(weights_in(tmp_path / "out"), frozen | moved, rtol=0, atol=0)
    weightcast.export(step, tmp_path / "bare", "hf", config=config)
    assert text_section(written(tmp_path / "bare"))["mtp_num_hidden_layers"] == 0


def test_frozen_experts_come_from_the_base(tmp_path):
    tensors = trained("ernie4_5_moe", tmp_path).state_dict()
    step = step_of({name: each for name, each in tensors.items() if "layers.2.mlp" not in name}, tmp_path / "step-1")
    weightcast.export(step, tmp_path / "out", "hf", config=tmp_path / "base")
    ours, base, moved = (weights_in(tmp_path / name) for name in ("out", "base", "trained"))
    assert ours.keys() == base.keys()
    assert all(torch.equal(each, (base if "layers.2.mlp" in name else moved)[name]) for name, each in ours.items())


def test_a_name_that_cannot_be_placed_never_gets_the_bases_values(tmp_path):
    tensors = trained("dots1", tmp_path).state_dict()
    renamed = {name.replace("self_attn", "mixer"): each for name, each in tensors.items()}
    step, base = step_of(renamed, tmp_path / "step-1"), tmp_path / "base"
    assert f"--config {base / 'config.json'}" in refusal(step, "--config", base)
    assert "model.layers.0.mixer.q_proj.weight" in weightcast.load(step, config=base / "config.json").tensors


@pytest.mark.parametrize(
    ("model_type", "count", "draft"),
    [
        ("qwen3_5_text", "mtp_num_hidden_layers", "mtp.fc.weight"),
        ("qwen3_next", "num_nextn_predict_layers", "mtp.fc.weight"),
        ("glm4_moe", "num_nextn_predict_layers", "model.layers.4.eh_proj.weight"),
        ("ernie4_5_moe", "num_nextn_predict_layers", "model.mtp_linear_proj.0.weight"),
    ],
)
def test_draft_layers_come_from_the_base_or_are_not_counted(model_type, count, draft, tmp_path):
    step, base = step_of(trained(model_type, tmp_path).state_dict(), tmp_path / "step-1"), tmp_path / "base"
    (base / "config.json").write_text(json.dumps(written(base) | {count: 1}))
    assert_exports(step, tmp_path / "trained", tmp_path / "bare", "--config", base / "config.json")
    assert written(tmp_path / "bare")[count] == 0
    drafts = {draft: torch.randn(32, 64)}
    for folder in (base, tmp_path / "trained"):
        save_file(weights_in(folder) | drafts, folder / "model.safetensors", {"format": "pt"})
    assert_exports(step, tmp_path / "trained", tmp_path / "out", "--config", base, "--verify")
    assert written(tmp_path / "out")[count] == 1


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        (("layers.1.", "layers.2.", "layers.3."), "1 of its config's 4"),
        ("layers.3.", "3 of"),
        ("embed", "no embedding"),
    ],
)
def test_part_of_a_model_that_is_known_by_name_needs_its_base(lost, message, tmp_path):
    tensors, base = trained("dots1", tmp_path, tie_word_embeddings=False).state_dict(), tmp_path / "base"
    kept = {name: each for name, each in tensors.items() if not name.removeprefix("model.").startswith(lost)}
    step = step_of(kept, tmp_path / "step-1")
    said = refusal(step, "--config", base / "config.json")
    assert message in said and "Give --config the folder" in said
    assert weightcast.load(step, config=base).tensors.keys() == weights_in(base).keys()


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "ernie4_5_moe"])
def test_a_whole_state_with_a_lora_on_stacked_experts_is_merged(model_type, tmp_path):
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    with quiet():
        module = get_peft_model(trained(model_type, tmp_path), LoraConfig(r=2, init_lora_weights=False, **targets))
        module.save_pretrained(tmp_path / "adapter")
        step, base = step_of(module.state_dict(), tmp_path / "step-1"), tmp_path / "base"
        module.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert "Copy the run's adapter_config.json" in refusal(step, "--config", base, "--set", "lora_alpha=8")
    shutil.copy(tmp_path / "adapter" / "adapter_config.json", step)
    for index, config in enumerate((base, base / "config.json")):
        weightcast.export(step, tmp_path / f"out-{index}", "hf", config=config)
        torch.testing.assert_close(weights_in(tmp_path / f"out-{index}"), weights_in(tmp_path / "merged"))


def test_a_convolution_is_read_in_few_requests(tmp_path):
    tensors = trained("ernie4_5_moe", tmp_path).state_dict() | {"neck.weight": torch.randn(512, 512, 1, 1)}
    model = weightcast.load(step_of(tensors, tmp_path / "step-1"), config=tmp_path / "base" / "config.json")
    tracemalloc.start()
    try:
        values, peak = model["neck.weight"].numpy(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * values.nbytes and (values == tensors["neck.weight"].numpy()).all()


@pytest.mark.parametrize("axis", range(5))
def test_boxes_may_cut_any_axis(axis):
    whole = np.random.default_rng(0).random((4, 3, 2, 3, 5), np.float32)
    corners = [(0,) * 5, tuple(int(each == axis) for each in range(5))]
    parts = [from_array(np.ascontiguousarray(part)) for part in np.split(whole, [1], axis)]
    tensor, out = from_parts(list(zip(corners, parts, strict=True)), whole.shape, "Tensor"), np.empty((50, 3), "f4")
    tensor.read_into(out, 7, 0)
    assert (tensor.numpy() == whole).all() and (out == whole.reshape(-1, 5)[7:57, :3]).all()
