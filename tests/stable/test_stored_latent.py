"""A TensorRT-LLM checkpoint of DeepSeek V2, which the first release wrote. It is never written again."""

from pathlib import Path

import numpy as np
import pytest

import weightcast
from oracles import trtllm, trtllm_source
from support.cli import run
from support.models import IDS, reference_logits

STORED = Path(__file__).with_name("version-1-latent")


def test_it_verifies():
    report = weightcast.verify(STORED / "trtllm", STORED / "source")
    assert [report.steps[step].status for step in ("checksums", "structure", "values")] == ["passed"] * 3


def test_build_refuses_it_and_names_a_way_out(tmp_path):
    from transformers import AutoModelForCausalLM

    refusal = run("build", STORED / "trtllm", tmp_path / "engine", "--dry-run")
    assert refusal.code == 2 and "weightcast export hf" in refusal.err
    weightcast.export(STORED / "trtllm", tmp_path / "hf", "hf", dtype="fp32")
    module = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", attn_implementation="eager")
    np.testing.assert_allclose(reference_logits(module, IDS), trtllm.logits(STORED / "trtllm", IDS, []), atol=2e-4)


@trtllm_source.needs_source()
def test_the_builder_makes_no_engine_of_it(tmp_path):
    with pytest.raises(trtllm_source.RejectedError, match="no attribute 'fused_q_proj'"):
        trtllm_source.build(f"trtllm-build --checkpoint_dir {STORED / 'trtllm'} --output_dir {tmp_path}")
