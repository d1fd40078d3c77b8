"""Embedding models and rerankers: llama.cpp gives what sentence-transformers does, and the file reads back as one."""

import functools
import re
import shutil
import sys

import numpy as np
import pytest
import torch

import weightcast
from oracles import llama_cpp
from support.cli import run
from support.folders import edit_json
from support.models import HIDDEN, LLAMA, tiny, with_random_weights
from support.tools import ROOT, lasting_folder
from weightcast import UnsupportedError, VerificationError

TEXT, PAIR = "The quick brown fox", ("the lazy dog", "naps in the sun")
PAIR_TEMPLATE = (
    """{% for m in messages %}{{ {"query": 'Q: "', "document": '" D: '}[m.role] }}{{ m.content }}{% endfor %}?"""
)


@functools.cache
def st():
    sys.path.append(str(ROOT / ".tools" / "sentence-transformers"))
    import sentence_transformers

    return sentence_transformers


@functools.cache
def embedder(mode, normalised=True):
    """As Qwen 3's: without a head, and with a token after each text that is not the end of a turn."""
    from tokenizers import Tokenizer, processors

    package, folder = st(), lasting_folder()
    base = shutil.copytree(tiny("qwen3").path, folder / "base")
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", None, [("<|endoftext|>", 0)])
    tokenizer.save(str(base / "tokenizer.json"))
    edit_json(base / "tokenizer_config.json", pad_token="<|endoftext|>", chat_template=None)
    modules = package.sentence_transformer.modules
    stages = [modules.Transformer(str(base)), modules.Pooling(HIDDEN, mode), modules.Normalize()]
    package.SentenceTransformer(modules=stages[: 2 + normalised]).save(
        str(folder / "embedder"), create_model_card=False
    )
    return folder / "embedder"


def pooled(file, text, *flags):
    """llama-embedding prints through its log, which loses pieces on a busy machine. A torn array is asked for again."""
    settings = ("-t", 1, "-c", 256, "--no-warmup", "-fa", "off", "--no-escape", "--embd-separator", "<#>")
    arguments = ("-m", file, "-p", text, "--embd-output-format", "array", *settings, *flags)
    number = r"-?(\d+\.\d{7}|nan|inf)"
    for _ in range(10):
        printed = llama_cpp.run("llama-embedding", *arguments).stdout.strip()
        if re.fullmatch(rf"\[\[{number}(,{number})*\]\]", printed):
            return np.array(printed.strip("[]").split(","), float)
    pytest.fail(f"llama-embedding printed {printed!r}")


def classifier(labels, case="qwen3"):
    from transformers import AutoConfig, AutoModelForSequenceClassification

    config = AutoConfig.from_pretrained(tiny(case).path, num_labels=labels, pad_token_id=0)
    folder = with_random_weights(AutoModelForSequenceClassification.from_config(config), "classifier").path
    edit_json(folder / "tokenizer_config.json", pad_token="<|endoftext|>", chat_template=PAIR_TEMPLATE)
    return folder


def ranked(file):
    """llama-embedding writes a pair into the file's own prompt. The score is the first of the numbers."""
    return pooled(file, "\t".join(PAIR), "--embd-normalize", -1)[0]


@pytest.mark.parametrize(("mode", "normalised"), [("lasttoken", True), ("mean", False)])
def test_llama_cpp_gives_the_vectors_and_the_file_comes_back(mode, normalised, tmp_path):
    source, out = embedder(mode, normalised), tmp_path / "e.gguf"
    truth = st().SentenceTransformer(str(source)).encode(TEXT)
    assert "--embeddings" in weightcast.export(source, out, "gguf", verify=True).usage[0]
    found = pooled(out, TEXT, "--embd-normalize", 2 if normalised else -1)
    assert np.abs(found - truth).max() < 5e-3 * np.abs(truth).max()
    weightcast.export(out, tmp_path / "back", "hf", verify=True)
    np.testing.assert_allclose(st().SentenceTransformer(str(tmp_path / "back")).encode(TEXT), truth, atol=1e-5)
    assert "pooling" in weightcast.verify(out).steps["values"].summary


def test_a_reranker_with_one_score_gives_it_and_comes_back(tmp_path):
    source, out = classifier(1), tmp_path / "r.gguf"
    (truth,) = st().CrossEncoder(str(source)).predict([PAIR])
    assert "--reranking" in weightcast.export(source, out, "gguf", verify=True).usage[0]
    assert ranked(out) == pytest.approx(truth, abs=2e-3)
    weightcast.export(out, tmp_path / "back", "hf", verify=True)
    assert st().CrossEncoder(str(tmp_path / "back")).predict([PAIR])[0] == pytest.approx(truth, abs=1e-5)


def test_a_generator_that_scores_by_two_tokens(tmp_path):
    base = shutil.copytree(tiny("qwen3").path, tmp_path / "base")
    edit_json(base / "tokenizer_config.json", pad_token="<|endoftext|>", chat_template=PAIR_TEMPLATE)
    modules = st().cross_encoder.modules
    stages = [modules.Transformer(str(base), transformer_task="text-generation"), modules.LogitScore(40, 50)]
    model = st().CrossEncoder(modules=stages)
    model.save(str(tmp_path / "source"), create_model_card=False)
    weightcast.export(tmp_path / "source", tmp_path / "r.gguf", "gguf", verify=True)
    assert ranked(tmp_path / "r.gguf") == pytest.approx(model.predict([PAIR])[0], abs=2e-3)


def test_pooling_rank_scores_yes_against_no(tmp_path):
    from tokenizers import Tokenizer

    source = shutil.copytree(tiny("qwen3").path, tmp_path / "source")
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save(str(source / "tokenizer.json"))
    weightcast.export(source, tmp_path / "r.gguf", "gguf", pooling="rank")
    assert weightcast.verify(tmp_path / "r.gguf").ok
    prompt = weightcast.load(tmp_path / "r.gguf").pooling.pair_template.format(query=PAIR[0], document=PAIR[1])
    logits = tiny("qwen3").logits(tokenizer.encode(prompt).ids)[-1, [*map(tokenizer.token_to_id, ("yes", "no"))]]
    found = pooled(tmp_path / "r.gguf", "\t".join(PAIR), "--embd-normalize", -1, "-c", 512)[0]
    assert found == pytest.approx(float(torch.tensor(logits).softmax(0)[0]), abs=5e-3)


def test_only_targets_with_a_place_for_pooling_take_the_file(tmp_path):
    weightcast.export(embedder("lasttoken"), tmp_path / "e.gguf", "gguf")
    assert "an embedding model" in run("export", "yalm", tmp_path / "e.gguf", tmp_path / "e.yalm").err
    assert weightcast.load(tmp_path / "e.gguf", overrides={"qwen3.pooling_type": None}).pooling is None
    with pytest.raises(VerificationError, match="tokens is 'last', but the source's is 'mean'"):
        weightcast.verify(tmp_path / "e.gguf", embedder("mean", False))


def test_what_llama_cpp_would_compute_otherwise_is_refused(tmp_path):
    from transformers import AutoModel, BertConfig

    sizes = {key: LLAMA[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")}
    bert = with_random_weights(AutoModel.from_config(BertConfig(**sizes, num_hidden_layers=1)), "bert").path
    refused = {embedder("max"): "not by max", classifier(2, "llama"): "only on Qwen 3", bert: "convert_hf_to_gguf.py"}
    for source, named in refused.items():
        with pytest.raises(UnsupportedError, match=named):
            weightcast.export(source, tmp_path / "e.gguf", "gguf")
        weightcast.export(source, tmp_path / "folder", "hf", dry_run=True)


def test_inspect_gives_the_verdict_on_an_embedding_model():
    found = weightcast.inspect(embedder("lasttoken"))
    assert found.depth == "by name" and found.targets["gguf"].facts == {"architecture": "qwen3"}
