"""The families beyond Llama's kin: run by our executor, read back, and refused where a class falls short."""

import json

import numpy as np
import pytest

import weightcast
from support.models import IDS, LLAMA3, MORE_CASES, reference_logits, tiny
from support.trtllm import FURTHER_CASES, WITHOUT_STAGES, executed_logits, greedy, tiled, tolerance


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != "weightcast.json"}


def assert_exact(model, out, **options):
    np.testing.assert_allclose(executed_logits(model.path, out, **options), model.logits(), atol=tolerance(model))
    return json.loads((out / "config.json").read_text())["architecture"].removesuffix("ForCausalLM")


@pytest.mark.parametrize("case", FURTHER_CASES)
def test_there_and_back(case, tmp_path):
    """At tp 4 and with every other split that the class has; then split anew, and back to Hugging Face."""
    from transformers import AutoModelForCausalLM

    model, name = tiny(case), FURTHER_CASES[case]
    options = {"tp": 4, "pp": 1 if name in WITHOUT_STAGES else 2, "parallel_embedding": "vocab"}
    if weightcast.load(model.path).config.layers[-1].experts:
        options["moe_ep"] = 2
    assert assert_exact(model, tmp_path / "wide", verify=True, **options) == name

    weightcast.export(tmp_path / "wide", tmp_path / "anew", "trtllm", tp=2)
    assert assert_exact(model, tmp_path / "direct", tp=2) == name
    anew, direct = files(tmp_path / "anew"), files(tmp_path / "direct")
    assert [key for key in anew | direct if anew.get(key) != direct.get(key)] == []

    weightcast.export(tmp_path / "wide", tmp_path / "hf", "hf")
    module = AutoModelForCausalLM.from_pretrained(
        tmp_path / "hf", attn_implementation=model.module.config._attn_implementation
    )
    np.testing.assert_allclose(reference_logits(module, IDS), model.logits(), atol=tolerance(model))


@pytest.mark.parametrize(
    ("case", "config", "options", "name"),
    [
        ("gptj", {"n_inner": 272}, {"tp": 2}, "Phi"),
        ("gpt-neox", {"rotary_pct": 1.0, "intermediate_size": 272}, {"tp": 2, "pp": 3}, "Falcon"),
        ("gpt-neox", {"attention_bias": False}, {"parallel_embedding": "hidden", "tp": 2}, "GPTNeoX"),
        ("olmo", {"attention_bias": True, "clip_qkv": None}, {"tp": 2}, "GPT"),
        ("phimoe", {"attention_bias": False, "lm_head_bias": False}, {"tp": 2}, "PhiMoE"),
        ("cohere-qk-norm", {"num_key_value_heads": 12}, {"tp": 2}, "Cohere"),
        ("qwen3", {"num_key_value_heads": 12}, {"tp": 2}, "Qwen3"),
        ("persimmon", {"intermediate_size": 48}, {"tp": 12}, "GPT"),
        ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}, {"tp": 2, "pp": 3}, "Gemma3"),
    ],
    ids=str,
)
def test_unusual_configs(case, config, options, name, tmp_path):
    assert assert_exact(tiny(case, **config), tmp_path, verify=True, **options) == name


@pytest.mark.parametrize("case", sorted(MORE_CASES.keys() - FURTHER_CASES.keys()))
def test_any_other_family_is_right_or_refused(case, tmp_path):
    try:
        assert_exact(tiny(case), tmp_path, tp=2)
    except weightcast.UnsupportedError as refusal:
        assert "cannot express" in str(refusal) and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("case", "overrides", "options", "message"),
    [
        ("gptj", {"layer_norm_epsilon": 1e-3}, {}, "a norm epsilon of 0.001"),
        (
            "gpt-neox",
            {"rope_parameters": LLAMA3 | {"rope_theta": 5000.0, "partial_rotary_factor": 0.5}},
            {},
            "rope-scaling",
        ),
        ("gpt-neox", {}, {"pp": 2}, "GPTNeoXForCausalLM has no pipeline stages"),
        ("falcon-40b", {"layer_norm_epsilon": 1e-3}, {}, "a norm epsilon of 0.001"),
        ("bloom", {}, {"pp": 2}, "BloomForCausalLM has no pipeline stages"),
        ("cohere", {}, {"tp": 2, "parallel_embedding": "hidden"}, "always splits the embedding by vocab"),
        ("qwen2-moe", {}, {"tp": 6, "moe_ep": 2}, "These tp= values work: 1, 2, 4"),
        ("qwen2-moe", {}, {"quant": "int4-group"}, "shared expert"),
        ("stablelm-12b", {}, {}, "mixed-norms"),
    ],
    ids=str,
)
def test_what_a_class_would_compute_otherwise(case, overrides, options, message, tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match=message):
        weightcast.export(tiny(case).path, tmp_path, "trtllm", overrides=overrides, **options)


@pytest.mark.parametrize(
    ("case", "config", "message"),
    [
        ("gpt-neox", {"intermediate_size": 272}, "an MLP width of 272"),
        ("qwen2-moe", {"mlp_only_layers": [1]}, "mixed-layers"),
    ],
    ids=str,
)
def test_shapes_that_a_class_cannot_hold(case, config, message, tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match=message):
        weightcast.export(tiny(case, **config).path, tmp_path, "trtllm")


@pytest.mark.parametrize(
    ("hub_id", "options"), [("EleutherAI/pythia-70m", {"tp": 2}), ("ibm-granite/granite-4.0-350m", {"tp": 2, "pp": 2})]
)
def test_real_models_give_transformers_greedy_tokens(hub_id, options, tmp_path):
    prompt, ids = greedy(hub_id)
    logits = executed_logits(hub_id, tmp_path, ids[:-1], **options)
    assert logits[len(prompt) - 1 :].argmax(-1).tolist() == ids[len(prompt) :]


@pytest.mark.parametrize("case", ["granite", "falcon-40b", "stablelm", "glm", "cohere"])
def test_fp8_by_rows(case, tmp_path):
    """Its attention has no scale of its own, so Granite's goes into q."""
    model = tiled(case)
    logits = executed_logits(model.path, tmp_path, tp=2, quant="fp8", verify=True)
    assert np.linalg.norm(logits - model.logits()) < 0.2 * np.linalg.norm(model.logits())


@pytest.mark.parametrize("case", ["gptj", "falcon-rw", "mpt", "persimmon", "dbrx", "phi3-longrope"])
def test_fp8_by_rows_is_refused_where_its_layers_fall_short(case, tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match="simpler layers"):
        weightcast.export(tiny(case).path, tmp_path, "trtllm", quant="fp8")
