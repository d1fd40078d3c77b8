"""Every model either gives transformers' logits in the real OpenNMT-py, or is refused with the reason."""

import copy

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import weightcast
from oracles import opennmt
from support.cli import run
from support.folders import assert_computes
from support.models import CASES, CONTEXT, IDS, reference_logits, tiny

REFUSED = {
    "mixtral": "router reads the hidden state before the norm",
    "qwen3": "qk-norm",
    "qwen3-moe": "qk-norm",
    "gemma2": "output-norms",
    "gemma3": "output-norms",
    "opt-350m": "post-norm",
    "gpt1": "post-norm",
    "falcon-rw": "scaled-alibi",
    "olmo": "qkv-clip",
    "nemotron": "relu2",
    **dict.fromkeys(["mistral-window", "starcoder2"], "sliding-window"),
    **dict.fromkeys(["llama-linear", "llama-dynamic", "llama-llama3", "llama-yarn", "phi3-longrope"], "rope-scaling"),
}
TANH_GELU = {"phi", "gemma", "gpt2"}


def exported(source, folder, **options):
    report = weightcast.export(source, folder / "m.pt", "opennmt", **options)
    return opennmt.logits(folder / "m.pt", IDS), " ".join(report.warnings)


def logits_with_erf_gelu(module):
    module = copy.deepcopy(module)
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if "GELU" in type(child).__name__.upper():
                setattr(parent, name, torch.nn.GELU())
    return reference_logits(module, IDS)


@pytest.mark.parametrize("case", [case for case in CASES if case not in REFUSED])
def test_logits(tmp_path, case):
    source = tiny(case)
    logits, warnings = exported(source.path, tmp_path)
    expected = source.logits()
    assert ("GELU" in warnings) == (case in TANH_GELU)
    if case in TANH_GELU:  # The caveat is small, and is the whole difference.
        np.testing.assert_allclose(logits, expected, atol=1e-2)
        expected = logits_with_erf_gelu(source.module)
    np.testing.assert_allclose(logits, expected, atol=1e-4)


CLASSIC = """gptj gpt-neox gpt-neox-sequential falcon-7b falcon-11b falcon-40b bloom mpt cohere glm gpt-bigcode
    starcoder2 stablelm olmo granite granite4""".split()  # noqa: SIM905
RETURNING = [case for case in (*CLASSIC, "phi") if case != "bloom"]  # Its embedding norm is folded for good.
FITTING = {
    "mpt": {"attn_config": {"clip_qkv": None}},
    "olmo": {"clip_qkv": None},
    "starcoder2": {"sliding_window": CONTEXT},
}


@pytest.mark.parametrize("case", CLASSIC)
def test_logits_of_further_families_and_of_what_is_read_back(tmp_path, case):
    source = tiny(case, **FITTING.get(case, {}))
    logits, warnings = exported(source.path, tmp_path, verify=True)
    expected = logits_with_erf_gelu(source.module) if "GELU" in warnings else source.logits()
    np.testing.assert_allclose(logits, expected, atol=2e-4)
    assert_computes(tmp_path / "m.pt", logits)


@pytest.mark.parametrize(("case", "reason"), REFUSED.items())
def test_refusals(tmp_path, case, reason):
    with pytest.raises(weightcast.UnsupportedError, match=f"{reason}.*Targets that take this model:.* hf"):
        weightcast.export(tiny(case).path, tmp_path / "m.pt", "opennmt")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("case", "config"),
    [
        ("llama-biases", {"head_dim": 10}),
        ("llama-biases", {"head_dim": 22, "tie_word_embeddings": True}),
        ("qwen2", {"hidden_size": 200, "head_dim": 14}),  # Both the heads and the hidden size need padding.
        ("llama", {"rope_theta": 333.5, "hidden_act": "gelu"}),
        ("gpt2", {"scale_attn_weights": False, "activation_function": "gelu"}),
        ("opt", {"word_embed_proj_dim": 112, "enable_bias": False}),
    ],
    ids=str,
)
def test_models_that_need_fitting(tmp_path, case, config):
    source = tiny(case, **config)
    np.testing.assert_allclose(exported(source.path, tmp_path)[0], source.logits(), atol=5e-4)


@pytest.mark.parametrize("shards", [None, 1, 3])
@pytest.mark.parametrize("case", ["llama-tied", "opt"])
def test_a_16_bit_source_loses_nothing_in_either_layout(tmp_path, case, shards):
    source = tiny(case, dtype="bfloat16")
    np.testing.assert_allclose(exported(source.path, tmp_path, shards=shards)[0], source.logits(), atol=1e-4)


def test_dropping_rope_scaling_gives_the_unscaled_model(tmp_path):
    logits, warnings = exported(tiny("llama-llama3").path, tmp_path, drop=["rope-scaling"])
    assert "Dropped rope scaling" in warnings
    np.testing.assert_allclose(logits, tiny("llama").logits(), atol=1e-4)


def test_dropping_the_window_gives_the_model_without_one(tmp_path):
    logits, _ = exported(tiny("mistral-window").path, tmp_path, drop=["sliding-window"], verify=True)
    np.testing.assert_allclose(logits, tiny("mistral").logits(), atol=1e-4)


@pytest.mark.parametrize(
    ("case", "config"),
    [*((case, FITTING.get(case, {})) for case in RETURNING), ("cohere", {"attention_bias": True})],
    ids=str,
)
def test_the_way_back_to_hf_sheds_the_biases_that_opennmt_needed(tmp_path, case, config):
    logits, _ = exported(tiny(case, **config).path, tmp_path)
    weightcast.export(tmp_path / "m.pt", tmp_path / "back", "hf", verify=True)
    back = AutoModelForCausalLM.from_pretrained(tmp_path / "back", attn_implementation="eager")
    np.testing.assert_allclose(reference_logits(back, IDS), logits, atol=2e-4)
    assert case != "cohere" or back.config.model_type == "cohere"


@pytest.mark.parametrize("stop_ids", [[2, 0], [0, 7, 2]], ids=str)
def test_of_several_stop_tokens_one_must_be_chosen(tmp_path, stop_ids):
    source, out = tiny(eos_token_id=stop_ids).path, tmp_path / "m.pt"
    refusal = run("export", "opennmt", source, out)
    assert refusal.code == 2 and "--set eos_token_id=N" in refusal.err and "2 for '<|im_end|>'" in refusal.err
    for chosen in stop_ids:
        assert run("export", "opennmt", source, out, "--set", f"eos_token_id={chosen}", "--verify", "--force").code == 0
        assert weightcast.load(out).generation.stop_ids == (chosen,)


def test_an_end_token_that_only_the_tokenizer_names_is_the_stop_token(tmp_path):
    weightcast.export(tiny(eos_token_id=0).path, tmp_path / "m.pt", "opennmt", verify=True)
    assert weightcast.load(tmp_path / "m.pt").generation.stop_ids == (2,)


def test_an_mlp_that_opennmt_lacks_is_refused(tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match="no gated MLP with relu"):
        weightcast.export(tiny("llama", hidden_act="relu").path, tmp_path / "m.pt", "opennmt")


def test_more_positions_than_opennmt_holds(tmp_path):
    source = tiny("opt", max_position_embeddings=5003)
    logits, warnings = exported(source.path, tmp_path)
    assert "5000 positions" in warnings
    np.testing.assert_allclose(logits, source.logits(), atol=1e-4)
