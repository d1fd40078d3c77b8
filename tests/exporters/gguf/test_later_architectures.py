"""Models with vision, and the architectures that only a later llama.cpp than the pinned one computes.

Those are a sweep: see docs/reference/gguf.md. Without it they are only verified and read back.
"""

import numpy as np
import pytest

import weightcast
from oracles import llama_cpp
from support.gguf_cases import LATER, UNKNOWN, for_llama_cpp
from support.models import IDS, ORIGINAL
from support.with_vision import WITH_VISION, with_vision
from weightcast.canonical.difference import compare
from weightcast.engines.forward import NumpySession

LONG_IDS = np.random.default_rng(3).integers(8, 300, 300).tolist()
"""Two of DeepSeek V4's longest runs."""
YARN = ORIGINAL | {"rope_type": "yarn", "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 1.0}
is_a_sweep = pytest.mark.skipif(not llama_cpp.IS_ANOTHER_BUILD, reason="LLAMA_CPP names no later build.")


def error(logits, truth):
    return np.abs(logits - truth).max() / np.abs(truth).max()


def exported(source, tmp_path):
    out = tmp_path / "model.gguf"
    report = weightcast.export(source.path, out, "gguf", verify=True, modalities="text")
    return out, {warning.code for warning in report.warnings}


def assert_comes_back(source, out):
    model, again = weightcast.load(source.path), weightcast.load(out)
    assert list(compare(again.config.in_effect(), model.config.in_effect(), 1e-6)) == []
    assert again.family == model.family
    assert error(NumpySession(again).feed(IDS, all_logits=True), source.logits()) < 1e-4


@pytest.mark.parametrize("case", LATER)
def test_a_file_with_an_indexer_is_read_back_as_the_same_model(case, tmp_path):
    out, codes = exported(for_llama_cpp(case), tmp_path)
    assert "sparse-needs-recent-build" in codes
    assert_comes_back(for_llama_cpp(case), out)


@is_a_sweep
@pytest.mark.parametrize("case", [case for case in LATER if case != "minimax-m3"])
def test_llama_cpp_picks_the_keys_that_transformers_picks(case, tmp_path):
    source, ids = for_llama_cpp(case), LONG_IDS if case == "deepseek-v4" else IDS
    assert error(llama_cpp.logits(exported(source, tmp_path)[0], ids, context=512), source.logits(ids)) < 3e-5


@pytest.mark.parametrize("case", UNKNOWN)
def test_a_file_that_the_pinned_build_does_not_load_is_read_back_as_the_same_model(case, tmp_path):
    assert_comes_back(for_llama_cpp(case), exported(for_llama_cpp(case), tmp_path)[0])


@is_a_sweep
@pytest.mark.parametrize("case", UNKNOWN)
def test_a_later_build_gives_the_logits_of_transformers(case, tmp_path):
    source = for_llama_cpp(case)
    assert error(llama_cpp.logits(exported(source, tmp_path)[0], IDS), source.logits()) < 3e-5


@is_a_sweep
def test_llama_cpp_picks_blocks_only_with_flash_attention(tmp_path):
    source = for_llama_cpp("minimax-m3", layer_types=["indexed_attention"] * 3)  # The others would run in fp16.
    (out, codes), truth = exported(source, tmp_path), source.logits()
    assert "sparse-needs-flash-attention" in codes
    assert error(llama_cpp.logits(out, IDS, flash_attention=True), truth) < 3e-5
    dense, picked = llama_cpp.logits(out, IDS), 12
    assert error(dense[:picked], truth[:picked]) < 3e-5 < 1e-2 < error(dense, truth)


@pytest.mark.parametrize("case", [case for case in WITH_VISION if case != "minimax-m3-vl"])
def test_llama_cpp_computes_the_language_model_of_a_model_with_vision(case, tmp_path):
    source = with_vision(case)
    out, _ = exported(source, tmp_path)
    assert error(llama_cpp.logits(out, IDS), source.logits()) < 3e-5
    assert_comes_back(source, out)


def test_kimi_k2_needs_its_ramp_as_flags(tmp_path):
    source = for_llama_cpp(
        "deepseek-v3", rope_scaling=YARN | {"beta_fast": 1.0, "original_max_position_embeddings": 64}
    )
    out, codes = exported(source, tmp_path)
    assert "yarn-betas-by-flag" in codes
    assert error(llama_cpp.logits(out, IDS, beta_fast=1), source.logits()) < 3e-5
    assert error(llama_cpp.logits(out, IDS), source.logits()) > 1e-3
    assert_comes_back(source, out)


def test_a_small_epsilon_may_differ_from_that_of_the_latents(tmp_path):
    source = for_llama_cpp("deepseek-v3", rms_norm_eps=1e-5)
    out, codes = exported(source, tmp_path)
    assert codes == {"latent-epsilon"}
    assert error(llama_cpp.logits(out, IDS), source.logits()) < 1e-4
    assert_comes_back(source, out)
