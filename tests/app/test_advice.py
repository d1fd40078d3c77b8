"""A refusal's advice leads to a working export."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import weightcast
from support.exports import edit_torch
from support.folders import assert_computes
from support.models import IDS, reference_logits, tiny


@pytest.fixture
def trained(tmp_path):
    """One step of onmt_train moves the head's bias, which the export wrote as zeros."""
    weightcast.export(tiny().path, tmp_path / "m.pt", "opennmt")
    with edit_torch(tmp_path / "m.pt") as checkpoint:
        checkpoint["generator"]["bias"] = torch.linspace(-0.001, 0.002, len(checkpoint["generator"]["bias"]))
    return tmp_path / "m.pt"


@pytest.mark.parametrize("target", ["hf", "trtllm"])
def test_a_head_bias_from_training_can_be_dropped_at_a_stated_cost(target, trained, tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match=r'drop=\["head-bias"\]'):
        weightcast.export(trained, tmp_path / "out", target)
    report = weightcast.export(trained, tmp_path / "out", target, drop="head-bias", verify=True)
    assert "head.bias are up to 0.002" in " ".join(report.warnings)
    assert_computes(tmp_path / "out", tiny().logits())
    if target == "hf":
        assert_computes(tiny().path, reference_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), IDS))


@pytest.mark.parametrize(
    ("theta", "options", "warned"), [(5e3, {}, True), (1e4, {}, False), (5e3, {"shards": 2}, False)]
)
def test_a_rope_that_ctranslate2_would_lose_is_named(theta, options, warned, tmp_path):
    report = weightcast.export(tiny(rope_theta=theta).path, tmp_path / "m.pt", "opennmt", **options)
    assert ("CTranslate2" in " ".join(report.warnings)) == warned


@pytest.mark.parametrize("seed", range(6))
def test_an_honest_fp16_mixture_with_one_expert_a_token_verifies(seed, tmp_path):
    source = tiny("mixtral", seed=seed, num_experts_per_tok=1, num_local_experts=16, intermediate_size=48).path
    assert weightcast.export(source, tmp_path / "out", "onnx", dtype="fp16", verify=True).verified
