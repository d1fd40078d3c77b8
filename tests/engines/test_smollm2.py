"""A real model, from its hub id to text."""

import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import weightcast
from oracles.yalm_upstream import Upstream
from support.cli import run
from support.models import reference_logits
from support.vocabularies import TEXTS
from weightcast.engines.native import NativeSession
from weightcast.tensors.compose import from_array

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
PASSAGE = (
    "The harbour town woke slowly in winter. Fishing boats stayed tied to the quay, and the only sound before noon was "
    "the bell of the bakery door. In 1987 a storm had taken the old pier, and people still measured the years from "
    "that night. The new one was built of concrete, 240 metres long, with a small light at its end. Children raced "
    "bicycles along it in summer, while their grandparents sat on the wall and argued about the price of diesel.\n\n"
    "A computer stores numbers in binary, so most decimal fractions can only be approximated. When many such numbers "
    "are added, the small errors accumulate, and the order of the additions changes the result. Careful programs "
    "therefore compare values within a tolerance instead of testing them for equality."
)


@pytest.fixture(scope="module")
def reference():
    return reference_of(MODEL)


def reference_of(model):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    module, tokenizer = (
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        AutoTokenizer.from_pretrained(model),
    )
    ids = tokenizer(PASSAGE).input_ids
    logits = reference_logits(module, ids)
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits[:-1]), torch.tensor(ids[1:]))
    return SimpleNamespace(module=module, tokenizer=tokenizer, ids=ids, logits=logits, perplexity=loss.exp().item())


@pytest.fixture(scope="module")
def fp16(tmp_path_factory):
    path = tmp_path_factory.mktemp("smollm2") / "smol.yalm"
    weightcast.export(MODEL, path, "yalm")
    yield path
    path.unlink()


def perplexity(path):
    path.with_suffix(".txt").write_text(PASSAGE)
    return run("run", path, "--perplexity", path.with_suffix(".txt"), "--json").json["perplexity"]


def test_upstream_has_the_logits_of_transformers(fp16, reference):
    np.testing.assert_allclose(Upstream(fp16).logits(reference.ids[:8]), reference.logits[:8], atol=2e-3)


def test_ids_are_those_of_the_library(fp16):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    session, library = NativeSession(fp16), Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    assert all(session.encode(text) == library.encode(text).ids for text in (PASSAGE, *TEXTS))


def test_a_chat_has_the_greedy_tokens_of_transformers(fp16, reference):
    result = run("run", fp16, "--chat", "--prompt", QUESTION, "--json").json
    messages = [{"role": "user", "content": QUESTION}]
    prompt = reference.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    assert result["prompt_ids"] + result["ids"] == reference.module.generate(**prompt, max_new_tokens=256)[0].tolist()
    assert "Paris" in result["text"] and result["stop"] == "stop-token"


def test_perplexity_in_fp16(fp16, reference):
    assert perplexity(fp16) == pytest.approx(reference.perplexity, rel=1e-3)


def test_perplexity_in_int8(tmp_path, reference):
    weightcast.export(MODEL, tmp_path / "int8.yalm", "yalm", quant="int8")
    assert perplexity(tmp_path / "int8.yalm") == pytest.approx(reference.perplexity, rel=1e-2)
    (tmp_path / "int8.yalm").unlink()


def test_int4_is_under_95_megabytes_and_costs_less_perplexity_than_q4_0(tmp_path, reference):
    from gguf import GGMLQuantizationType, quants

    weightcast.export(MODEL, tmp_path / "int4.yalm", "yalm", quant="int4")
    assert (tmp_path / "int4.yalm").stat().st_size < 95e6
    # Q4_0 at its best: only the layers' matrices are rounded, and neither the embedding nor any input.
    model, kind = weightcast.load(MODEL), GGMLQuantizationType.Q4_0
    rounded = {
        spec.name: from_array(quants.dequantize(quants.quantize(model[spec.name].numpy(np.dtype("f4")), kind), kind))
        for spec in model.config.tensors()
        if spec.is_layer_matrix
    }
    weightcast.export(replace(model, tensors={**model.tensors, **rounded}), tmp_path / "q4_0.yalm", "yalm")
    assert reference.perplexity < perplexity(tmp_path / "int4.yalm") < perplexity(tmp_path / "q4_0.yalm")
    for path in tmp_path.glob("*.yalm"):
        path.unlink()


@pytest.mark.skipif(not os.environ.get("WEIGHTCAST_MORE_MODELS"), reason="900 MB: set WEIGHTCAST_MORE_MODELS=1")
@pytest.mark.parametrize("model", ["EleutherAI/pythia-70m", "ibm-granite/granite-4.0-350m"])
def test_other_real_models_have_the_perplexity_of_transformers(tmp_path, model):
    weightcast.export(model, tmp_path / "model.yalm", "yalm", dtype="fp16" if "pythia" in model else "bf16")
    assert perplexity(tmp_path / "model.yalm") == pytest.approx(reference_of(model).perplexity, rel=1e-3)
    (tmp_path / "model.yalm").unlink()
