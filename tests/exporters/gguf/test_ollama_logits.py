"""Tiny models in Ollama, against transformers. WEIGHTCAST_SWEEP=all runs every family, not only the mended ones."""

import os
import shutil

import numpy as np
import pytest

import weightcast
from oracles import llama_cpp
from oracles.ollama import OllamaError
from support.exports import edit_json
from support.gguf_cases import ALL, LATER, REFUSED, UNKNOWN, for_llama_cpp
from support.models import IDS, ORIGINAL
from support.ollama_logits import TOLERANCE, error_in
from weightcast.exporters.gguf.splitting import SPLITTERS

YARN = {"rope_scaling": ORIGINAL | {"rope_type": "yarn", "factor": 8.0}}


def with_period(layers):
    return {"num_hidden_layers": layers, "layer_types": ["sliding_attention"] * (layers - 1) + ["full_attention"]}


MENDED = {
    "qwen3-yarn": ("qwen3", YARN),
    "qwen3.5-yarn": ("qwen3.5", YARN),
    "glm4-moe-without-biases": ("glm4-moe", {"attention_bias": False}),
    "ministral3": ("ministral3", {}),
}
WRONG = {
    "llama4": "layer norms",
    **dict.fromkeys(("gemma3", "cohere2", "olmo3"), "window in other layers"),
    **dict.fromkeys(("deepseek-v2-lite", "deepseek-v3-plain-queries"), "latent for queries"),
    **dict.fromkeys(("mimo-v2", "jais2", "exaone-moe", *LATER, *UNKNOWN), "is missing"),
    "nemotron-3-latent": "latent experts",
    "youtu": "needs experts",
}
"""With what the refusal names."""
SWEEP = {case: (case, {}) for case in ALL if case not in REFUSED and case not in WRONG} | {
    **{f"{case}-yarn": (case, YARN) for case in ("qwen3-moe", "qwen3-next", "lfm2")},
    "gemma3-as-published": ("gemma3", with_period(6) | {"rope_local_base_freq": 10000.0}),
    "cohere2-as-published": ("cohere2", with_period(4)),
    "olmo3-as-published": ("olmo3", with_period(4)),
    "deepseek-v2-lite-as-published": ("deepseek-v2-lite", {"num_hidden_layers": 27}),
}
IS_SWEEP = os.environ.get("WEIGHTCAST_SWEEP") == "all"
CASES = MENDED | (SWEEP if IS_SWEEP else {})


def fails_in(ollama, file, source):
    """Whether Ollama, given the file alone, computes another model or none."""
    modelfile = file.with_name("Modelfile")
    modelfile.write_text(f"FROM ./{file.name}\n")
    try:
        return error_in(ollama, modelfile, source) > 3 * TOLERANCE
    except OllamaError:
        return True


@pytest.mark.parametrize("name", CASES)
def test_ollama_gives_the_log_probabilities_of_transformers(name, ollama, tmp_path):
    case, changes = CASES[name]
    source = for_llama_cpp(case, **changes)
    folder = shutil.copytree(source.path, tmp_path / "source")
    with edit_json(folder / "tokenizer_config.json") as config:
        del config["chat_template"]  # Ollama has its own for some architectures.
    report = weightcast.export(folder, tmp_path / "m.gguf", "gguf", engine="ollama", verify=name in MENDED)
    codes = {warning.code for warning in report.warnings}
    if "yarn-truncated" in codes:
        changes = changes | {"rope_scaling": YARN["rope_scaling"] | {"truncate": True}}
    if "ollama-window-wider" in codes:
        changes = changes | {"sliding_window": source.module.config.sliding_window + 1}
    source = for_llama_cpp(case, **changes)
    error = error_in(ollama, tmp_path / "m.Modelfile", source, 10 if "window-not-stored" in codes else None)
    assert error < TOLERANCE
    if name in MENDED:
        truth = source.logits()
        assert np.abs(llama_cpp.logits(report.output, IDS) - truth).max() < 3e-5 * np.abs(truth).max()


@pytest.mark.parametrize("name", ["qwen3-yarn", "glm4-moe-without-biases"])
def test_a_mend_that_changes_tensors_is_needed_and_is_named_by_a_plain_export(name, ollama, tmp_path):
    case, changes = MENDED[name]
    source = for_llama_cpp(case, **changes)
    report = weightcast.export(source.path, tmp_path / "m.gguf", "gguf")
    assert any("Ollama does not compute this model" in note and "mends that" in note for note in report.notes)
    assert fails_in(ollama, tmp_path / "m.gguf", source)


@pytest.mark.parametrize("case", WRONG if IS_SWEEP else ["llama4", "gemma3", "jais2"])
def test_what_ollama_gets_wrong_is_refused(case, ollama, tmp_path):
    source = for_llama_cpp(case)
    with pytest.raises(weightcast.UnsupportedError, match=WRONG[case]):
        weightcast.export(source.path, tmp_path / "m.gguf", "gguf", engine="ollama")
    weightcast.export(source.path, tmp_path / "m.gguf", "gguf", engine="llama.cpp")
    assert fails_in(ollama, tmp_path / "m.gguf", source)


def test_deepseek_v3_is_refused_with_the_tokenizer_for_which_ollama_uses_its_own_code(ollama, tmp_path):
    source = for_llama_cpp("deepseek-v3")
    folder = shutil.copytree(source.path, tmp_path / "source")
    patterns = next(each.patterns for each in SPLITTERS if each.name == "deepseek-v3")
    splits = [
        {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False} for each in patterns
    ]
    with edit_json(folder / "tokenizer.json") as spec:
        to_bytes = spec["pre_tokenizer"] | {"use_regex": False}
        spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [*splits, to_bytes]}
    with pytest.raises(weightcast.UnsupportedError, match="latent attention"):
        weightcast.export(folder, tmp_path / "m.gguf", "gguf", engine="ollama")
    weightcast.export(folder, tmp_path / "m.gguf", "gguf", engine="llama.cpp")
    assert fails_in(ollama, tmp_path / "m.gguf", source)
