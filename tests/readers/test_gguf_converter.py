"""Files of llama.cpp's own converter, and the real vocabularies that lie beside it."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import weightcast
from oracles import llama_cpp, llama_cpp_converter
from support.exports import edit_json
from support.gguf_cases import ALL, REFUSED, for_llama_cpp
from support.models import CONTEXT, HIDDEN, IDS, ORIGINAL
from support.tools import converter_script
from weightcast.canonical.tokenizer import Settings, Tokenizer
from weightcast.engines.forward import NumpySession
from weightcast.exporters.gguf.statement import Statement
from weightcast.exporters.gguf.vocabulary import state_vocabulary
from weightcast.readers.gguf.file import ModelFile
from weightcast.readers.gguf.splitters import SPLITTERS
from weightcast.readers.gguf.tokenizer import Vocabulary
from weightcast.runtime_formats.gguf.writer import gguf_files
from weightcast.storage.resolve import locate

SEPARATOR = "\n__ggml_vocab_test__\n"

NOT_CONVERTED = {"gptj", "gpt-neox", "gpt-neox-sequential", "nemotron-h", "ministral", "mpt", "stablelm-12b"}
NOT_CONVERTED |= {"mimo-v2"}
"""The converter fails on these as transformers 5 saves them, or writes keys that contradict its tensors."""
USUAL_YARN = {"rope_scaling": ORIGINAL | {"rope_type": "yarn", "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 1.0}}
FULL_VOCABULARY = {"vocab_size": 323}
CHANGES = {
    "phi": {"intermediate_size": 4 * HIDDEN, "rope_theta": 1e4},
    "granite4": {"intermediate_size": 112},
    **{case: {"n_inner": None} for case in ("gpt2", "gpt-bigcode")},
    **{case: {"rope_theta": 1e4} for case in ("gemma", "gemma2", "glm", "stablelm", "falcon-7b", "falcon-11b")},
    "falcon-40b": {"bias": False, "rope_theta": 1e4},
    "gemma3": FULL_VOCABULARY | {"num_hidden_layers": 6, "layer_types": None},
    "gemma4": FULL_VOCABULARY | {"vocab_size_per_layer_input": 323},
    "gemma4-moe": FULL_VOCABULARY,
    "deepseek-v2-lite": USUAL_YARN,
    "deepseek-v3": USUAL_YARN,
    "solar-open": {"partial_rotary_factor": 1.0},
    "ernie4.5-moe": {"intermediate_size": 256},
    "minicpm3": {"v_head_dim": 16, "rope_theta": 1e4},
    "hunyuan": {"rope_theta": 1e4, "head_dim": 128, "max_position_embeddings": 32768}
    | {"rope_scaling": {"rope_type": "dynamic", "alpha": 1000.0, "factor": 1.0}},
    "cohere2": {"num_hidden_layers": 4, "layer_types": None},
    **{case: {"mamba_head_dim": 64, "ssm_state_size": 8} for case in ("nemotron-h-experts", "nemotron-3-latent")},
}
"""What the converter takes for granted, and would otherwise get wrong without a word."""
OLDER_KEYS = {
    "gpt2": {"n_ctx": CONTEXT},
    "glm-4.7-flash": {"first_k_dense_replace": 1, "scoring_func": "sigmoid"},
    "exaone-moe": {"scoring_func": "sigmoid"},
    "afmoe": {"route_norm": True},
    "hunyuan-moe": {"moe_intermediate_size": [64] * 3, "moe_topk": [3] * 3, "num_shared_expert": [1] * 3},
    "falcon-7b": {"num_kv_heads": 1},
    "cohere2": {"rotary_pct": 1.0},
    "granite4": {"layer_types": ["attention"] * 3},
    "granite4-hybrid": {"layer_types": ["mamba", "attention", "mamba"]},
    **{case: {"scoring_func": "sigmoid"} for case in ("deepseek-v3", "deepseek-v3-plain-queries", "minimax-m2")},
}
"""Published configs have these, and the converter needs them."""
CASES = [case for case in ALL if case not in {*REFUSED, *NOT_CONVERTED}]


def source_of(case):
    return for_llama_cpp(case, **CHANGES.get(case, {}))


@pytest.fixture(scope="module")
def converted(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("converted")
    tests = (item for item in request.session.items if item.module is request.module)
    chosen = {item.callspec.params["case"] for item in tests if "converted" in item.fixturenames}
    for case in chosen:
        with edit_json(shutil.copytree(source_of(case).path, folder / case) / "config.json") as config:
            config |= OLDER_KEYS.get(case, {})
    pairs = [path for case in chosen for path in (folder / case, folder / f"{case}.gguf")]
    subprocess.run(
        [sys.executable, llama_cpp_converter.__file__, converter_script(), *pairs], check=True, capture_output=True
    )
    return folder


@pytest.mark.parametrize("case", CASES)
def test_a_converted_file_gives_the_logits_of_transformers(case, converted):
    failure = converted / f"{case}.error"
    assert not failure.exists(), failure.read_text()[-300:]
    model, truth = weightcast.load(converted / f"{case}.gguf"), source_of(case).logits()
    assert {warning.code for warning in model.warnings} <= {"window-unknown", "activation-unknown", "yarn-unknown"}
    known = 11 if case in ("mistral-window", "ministral", "starcoder2") else len(IDS)
    logits = NumpySession(model).feed(IDS[:known], all_logits=True)
    assert np.abs(logits - truth[:known]).max() < 1e-4 * np.abs(truth).max()


@pytest.mark.parametrize(
    "name",
    [
        "gpt-2",
        "llama-bpe",
        "llama-spm",
        "phi-3",
        "qwen2",
        "falcon",
        "starcoder",
        "command-r",
        "gemma-4",
        "deepseek-llm",
        "deepseek-coder",
    ],
)
def test_a_real_vocabulary_gives_its_tokenizer_s_ids_when_read_and_when_written_again(name, tmp_path):
    file = converter_script().with_name("models") / f"ggml-vocab-{name}.gguf"
    keys = ModelFile(locate(file)).all_keys
    vocabulary, splitter = Vocabulary(keys), SPLITTERS.get(keys.raw("tokenizer.ggml.pre"))
    load = (lambda: vocabulary.byte_level(splitter)) if splitter else vocabulary.sentencepiece
    tokenizer, statement = Tokenizer("gguf", name, load, lambda: Settings(adds_bos=False)), Statement()
    state_vocabulary(tokenizer, tokenizer.size, statement)
    written = {"general.architecture": "llama", "tokenizer.ggml.add_bos_token": False, **statement.keys}
    (tmp_path / "again.gguf").write_bytes(gguf_files("again.gguf", written, {})[0].segments[0])

    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()]
    assert [tokenizer.encode(text) for text in texts] == expected
    longest = max(range(len(texts)), key=lambda index: len(texts[index]))
    assert llama_cpp.tokenize(tmp_path / "again.gguf", texts[longest]) == expected[longest]
