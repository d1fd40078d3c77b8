"""Every family's export, run by llama.cpp itself, and read back."""

import numpy as np
import pytest

import weightcast
from oracles import llama_cpp
from support.gguf_cases import ALL, CHANGES, NARROW, REFUSED, for_llama_cpp
from support.models import IDS, LLAMA3, ORIGINAL, tiny
from weightcast.canonical.difference import compare
from weightcast.canonical.features import FEATURES
from weightcast.canonical.parts.attention import Attention
from weightcast.canonical.parts.mlp import Mlp
from weightcast.engines.forward import NumpySession
from weightcast.exporters.gguf import EXPORTER

SLIDING, FULL = "sliding_attention", "full_attention"
YARN = ORIGINAL | {"rope_type": "yarn", "factor": 8.0}
FORMS = {
    "llama-yarn-magnitude": ("llama", {"rope_scaling": YARN | {"attention_factor": 1.5}}),
    "llama-llama3-other-ramp": (
        "llama",
        {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 100, "high_freq_factor": 9.0}},
    ),
    "qwen2-yarn": ("qwen2", {"rope_scaling": YARN}),
    "falcon-40b-as-published": ("falcon-40b", {"bias": False}),
    "granite4-dense-hybrid": ("granite4-hybrid", {"num_local_experts": 0, "position_embedding_type": "rope"}),
    "gemma2-27b": ("gemma2", NARROW | {"head_dim": 8, "num_hidden_layers": 46, "query_pre_attn_scalar": 16}),
    "gemma2-every-third": ("gemma2", {"layer_types": [SLIDING, SLIDING, FULL]}),
    "gemma3-wide-window": ("gemma3", {"sliding_window": 128}),
    "gemma3-linear": ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "deepseek-v3-usual-yarn": ("deepseek-v3", {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    "deepseek-v3-plain-yarn": ("deepseek-v3", {"rope_scaling": YARN}),
}
TAKEN = {case: (case, {}) for case in ALL if case not in REFUSED} | FORMS


def error(logits, truth):
    return np.abs(logits - truth).max() / np.abs(truth).max()


@pytest.mark.parametrize("name", TAKEN)
def test_llama_cpp_gives_the_logits_of_transformers_and_so_does_the_file_read_back(name, tmp_path):
    case, changes = TAKEN[name]
    source, out = for_llama_cpp(case, **changes), tmp_path / "model.gguf"
    codes = {warning.code for warning in weightcast.export(source.path, out, "gguf", verify=True).warnings}
    config, truth = weightcast.load(source.path).config, source.logits()
    windows = [each.window for each in config.find_all(Attention) if each.window]
    exact = min(windows) if "window-not-stored" in codes else len(IDS)
    has_gelu = "gelu" in config.first(Mlp).activation  # llama.cpp looks it up in a table of fp16.
    logits, reachable = llama_cpp.logits(out, IDS), truth
    if "yarn-truncated" in codes:
        reachable = for_llama_cpp(case, rope_scaling=YARN | {"truncate": True}).logits()
    assert error(logits[:exact], reachable[:exact]) < (3e-3 if has_gelu else 3e-5)
    assert exact == len(IDS) or error(logits[exact], truth[exact]) > 1e-2
    again = weightcast.load(out)
    known = exact if "window-unknown" in {warning.code for warning in again.warnings} else len(IDS)
    assert error(NumpySession(again).feed(IDS[:known], all_logits=True), truth[:known]) < 1e-4


@pytest.mark.parametrize("case", ["llama-llama3", "phi3-longrope", "mistral-window", "gemma3", "deepseek-v3"])
def test_the_config_comes_back_exactly(case, tmp_path):
    source = weightcast.load(for_llama_cpp(case).path)
    weightcast.export(source, tmp_path / "model.gguf", "gguf")
    again = weightcast.load(tmp_path / "model.gguf")
    assert list(compare(again.config.in_effect(), source.config.in_effect(), 2e-7)) == []
    assert (again.family, again.warnings) == (source.family, ())


def test_longrope_takes_its_short_factors_in_a_short_context(tmp_path):
    lengths = {"max_position_embeddings": 1024, "original_max_position_embeddings": 256}
    source = tiny("phi3-longrope", **lengths)
    [caveat] = weightcast.export(source.path, tmp_path / "model.gguf", "gguf").warnings
    assert "exact with -c 256 or less" in caveat
    assert error(llama_cpp.logits(tmp_path / "model.gguf", IDS, context=256), source.logits()) < 3e-5
    assert error(llama_cpp.logits(tmp_path / "model.gguf", IDS, context=512), source.logits()) > 1e-2


@pytest.mark.parametrize(
    ("case", "overrides", "named"),
    [
        *((case, {}, named) for case, named in REFUSED.items()),
        ("llama", {"hidden_act": "gelu_new"}, "gelu-tanh"),
        ("qwen3-moe", {"norm_topk_prob": False}, "qwen3moe, cannot express expert weights that do not sum to 1"),
        ("gemma2", {"query_pre_attn_scalar": 20}, "gemma2, scales attention as a query_pre_attn_scalar of 24"),
        ("gemma2", {"layer_types": [FULL, SLIDING, SLIDING]}, "window in all layers but every n-th"),
        ("gemma2", {"layer_types": [SLIDING] * 3}, "window in all layers but every n-th"),
        ("gemma2", {"final_logit_softcapping": None}, "always has a soft cap on logits"),
        ("llama-yarn", {"rope_scaling.beta_fast": 8}, "beta_fast at 32"),
        ("qwen3", {"rope_scaling": LLAMA3}, "no table of rope frequencies"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "attention-scale"),
        ("deepseek-v3", {"rms_norm_eps": 1e-3}, "one epsilon"),
        ("nemotron-h", {"time_step_limit": [0.1, 1.0]}, "no limits on Mamba's time step"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(case, overrides, named, tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match=named):
        weightcast.export(for_llama_cpp(case).path, tmp_path / "model.gguf", "gguf", overrides=overrides)
    assert not list(tmp_path.iterdir())


TWO_EPSILONS = ("glm-4.7-flash", "youtu", "minicpm3")


@pytest.mark.parametrize("case", TWO_EPSILONS)
def test_another_epsilon_in_the_latent_norms_is_a_warning(case, tmp_path):
    report = weightcast.export(
        tiny(case).path, tmp_path / "model.gguf", "gguf", dry_run=True, tokenizer=for_llama_cpp(case).path
    )
    assert "latent-epsilon" in report.warning_codes


@pytest.mark.parametrize("case", [case for case in CHANGES if case not in TWO_EPSILONS])
def test_a_case_is_changed_only_because_it_is_refused_as_it_is(case, tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match=r"llama\.cpp has no architecture|cannot express"):
        weightcast.export(tiny(case).path, tmp_path / "model.gguf", "gguf", dry_run=True)


def test_the_architectures_name_only_real_features():
    assert set(EXPORTER.features) <= set(FEATURES)
