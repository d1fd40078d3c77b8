"""The newest and the oldest dependencies that weightcast allows give the results of those that the oracles judge."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import weightcast
from support import vocabularies as made
from support.synthetic import model_for
from support.tools import ROOT
from weightcast.canonical.generation import Generation

TOUR = Path(__file__).with_name("tour.py")
OUTPUTS = {"hf": "model", "opennmt": "model.pt", "yalm": "model.yalm", "gguf": "model.gguf"}


def sentencepiece(**options):
    return lambda folder: made.write_sentencepiece(folder / "tokenizer.model", **options)


def without_a_tab_byte(folder):
    """Gemma's has a tab of its own in place of that byte."""
    spec = weightcast.load(folder.parent / "llama-2" / "source").tokenizer.json().decode()
    (folder / "tokenizer.json").write_text(spec.replace("<0x09>", "\\t"), encoding="utf-8")
    made.write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>"})


def byte_level(folder):
    made.byte_level(special=["<|endoftext|>"]).save(str(folder / "tokenizer.json"))
    made.write_json(folder / "tokenizer_config.json", {"eos_token": "<|endoftext|>"})


TOKENIZERS = {
    "llama-2": (sentencepiece(), OUTPUTS),
    "no-end": (sentencepiece(eos_id=-1), ["opennmt"]),
    "gemma": (without_a_tab_byte, ["hf", "opennmt", "yalm"]),
    "no-bytes": (sentencepiece(byte_fallback=False, vocab_size=220), ["hf", "opennmt", "yalm"]),
    "unigram": (sentencepiece(model_type="unigram", vocab_size=360), ["hf", "opennmt", "yalm"]),
    "gpt-2": (byte_level, OUTPUTS),
    "llama-3": (lambda folder: made.write_tiktoken(folder / "tokenizer.model"), OUTPUTS),
    "tekken": (lambda folder: made.write_tekken(folder / "tekken.json"), ["hf", "opennmt", "yalm"]),
}
"""How each is written, and the targets that it goes to."""
STORED = ROOT / "tests" / "stable" / "version-1-additions"
FURTHER = {
    "trtllm/model": ("trtllm", ["--tp", "2"]),
    "merged/model": ("hf", ["--lora", str(STORED / "adapter"), "--dtype", "bf16"]),
    "fp8/model": ("trtllm", ["--quant", "fp8"]),
    "q8/model.gguf": ("gguf", ["--quant", "q8_0"]),
    "int4/model.yalm": ("yalm", ["--quant", "int4"]),
}


def write_source(folder, write_tokenizer):
    """With as many rows as tokens, so that OpenNMT-py's special tokens must take the ids of others."""
    folder.mkdir()
    write_tokenizer(folder)
    model = replace(model_for(folder, spare_rows=0), generation=Generation())
    weightcast.export(model, folder / "source", "hf")
    return folder / "source"


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("sources"), []
    for name, (write, targets) in TOKENIZERS.items():
        source = str(write_source(folder / name, write))
        for target in targets:
            jobs.append({"source": source, "target": target, "out": f"{name}-{target}/{OUTPUTS[target]}", "flags": []})
    for out, (target, flags) in FURTHER.items():
        jobs.append({"source": str(STORED / "source"), "target": target, "out": out, "flags": flags})
    made.write_json(folder / "plan.json", {"jobs": jobs, "texts": made.TEXTS[:30]})
    return folder / "plan.json"


def tour(python, plan, folder):
    subprocess.run([python, "-I", TOUR, plan], cwd=folder, check=True, timeout=600)
    outcomes = json.loads((folder / "outcomes.json").read_text())
    errors = [each["error"] for each in outcomes.values() if "error" in each]
    assert not errors, "\n".join(errors)
    return outcomes


@pytest.fixture(scope="module")
def expected(plan, tmp_path_factory):
    return tour(sys.executable, plan, tmp_path_factory.mktemp("usual"))


@pytest.mark.parametrize("bound", ["newest", "oldest"])
def test_exports_and_ids_are_the_same(plan, expected, tmp_path, bound):
    if bound == "oldest" and sys.version_info >= (3, 12):
        pytest.skip("The oldest dependencies have no wheels for this Python.")
    python = ROOT / f".venv-{bound}" / "bin" / "python"
    assert python.exists(), "Run scripts/install-dependency-bounds."
    found = tour(python, plan, tmp_path)
    assert [(out, key) for out, each in expected.items() for key in each if found[out].get(key) != each[key]] == []
