"""torchtitan, torchtune, verl, LitGPT and Lightning, which scripts/test-trainers runs."""

import json

import pytest

import weightcast
from support.trained import assert_computes, assert_exports, copy_of, refusal
from support.trainers import saved_by


@pytest.mark.parametrize(
    ("trainer", "form", "case"),
    [
        *(("titan", case, case) for case in ("llama", "qwen3")),
        *(("titan_older", release, "llama") for release in ("0.2.2", "0.3.0")),
        *(("tune", case, case) for case in ("llama", "qwen2", "phi3")),
        *(("lit", form, "held") for form in ("epoch=0-step=3.ckpt", "sharded.ckpt")),
    ],
)
def test_a_config_gives_the_weights_bit_for_bit(trainer, form, case, tmp_path):
    saved = saved_by(trainer)
    base = saved / "base" / case
    confirmed = ["--set", "rope_theta=5000"] if trainer.startswith("titan") and case == "llama" else []
    assert_exports(saved / form, base, tmp_path / "out", "--config", base / "config.json", *confirmed)


def test_a_rope_that_torchtitan_does_not_train_is_refused_until_it_is_confirmed():
    saved = saved_by("titan")
    step, config = saved / "llama" / "step-10", saved / "base" / "llama"
    assert "--set rope_theta=5000." in refusal(step, "--config", config)
    assert_computes(step, config, config=config, overrides={"rope_theta": 5000})
    scaling = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}
    rope = {"rope_parameters": scaling | {"rope_type": "llama3", "rope_theta": 500000}}
    llama_3_1 = json.loads((config / "config.json").read_text()) | rope
    assert not weightcast.load(step, config=llama_3_1).warnings


def test_torchtunes_gemma_2_is_refused():
    saved = saved_by("tune")
    assert "not for gemma2" in refusal(saved / "gemma2", "--config", saved / "base" / "gemma2")


@pytest.mark.parametrize("form", ["fsdp", "hybrid"])
def test_verl_needs_no_flag(form, tmp_path):
    saved = saved_by("rl")
    assert "global_step_5" in assert_exports(saved / form, saved / "base" / "llama", tmp_path / "out")
    assert (tmp_path / "out" / "tokenizer.json").exists()


def test_verls_lora_is_merged_or_taken():
    saved = saved_by("rl")
    llama, adapter = saved / "base" / "llama", saved / "base" / "adapter"
    assert_computes(saved / "lora", llama, adapter)
    assert_computes(saved / "lora-only", llama, adapter, config=llama)
    assert_computes(llama, llama, adapter, lora=saved / "lora")
    assert "holds only a LoRA" in refusal(saved / "lora-only")


@pytest.mark.parametrize("form", ["llama-llama3", "mistral-window", "mixtral", "qwen2", "qwen3", "older"])
def test_litgpt_needs_no_flag(form, tmp_path):
    saved = saved_by("lit")
    base = saved / "base" / ("llama" if form == "older" else form)
    assert_exports(saved / form, base, tmp_path / "out")
    assert_computes(saved / form / "lit_model.pth", base)
    assert not weightcast.load(saved / form, config=base).warnings


def test_what_litgpt_has_beyond_that_is_refused(tmp_path):
    folder = copy_of(saved_by("lit") / "older", tmp_path)
    settings = folder / "model_config.yaml"
    settings.write_text(settings.read_text().replace("parallel_residual: false", "parallel_residual: true"))
    assert "parallel_residual" in refusal(folder)
    (folder / "lit_model.pth").rename(folder / "lit_model.pth.lora")
    assert "litgpt merge_lora" in refusal(folder)
