"""A real model in llama.cpp, and back from its Q4_K_M."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import weightcast
from oracles import llama_cpp
from support.models import reference_logits
from support.vocabularies import TEXTS
from weightcast.engines.native import NativeSession

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "<|im_start|>user\nName the planets of the solar system, in order.<|im_end|>\n<|im_start|>assistant\n"


def in_transformers(source):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    report = weightcast.export(MODEL, tmp_path_factory.mktemp("smollm2") / "smol.gguf", "gguf", dtype="fp16")
    assert report.warnings == ()
    return report.output


def test_llama_cpp_gives_the_ids_of_tokenizers(exported, tokenizer):
    text = PROMPT + "|".join(TEXTS)
    assert llama_cpp.tokenize(exported, text) == tokenizer.encode(text).ids
    assert weightcast.load(exported).tokenizer.encode(text) == tokenizer.encode(text).ids


def test_llama_cpp_gives_the_greedy_text_of_transformers(exported, tokenizer):
    prompt = tokenizer.encode(PROMPT).ids
    answer = llama_cpp.greedy(exported, prompt)
    assert reference_logits(in_transformers(MODEL), prompt + answer)[len(prompt) - 1 : -1].argmax(1).tolist() == answer
    assert "Mercury" in tokenizer.decode(answer)


def test_q4_k_m_goes_to_hf_trtllm_and_yalm(exported, tokenizer, tmp_path):
    quantized, ids = llama_cpp.quantize(exported, tmp_path / "q.gguf", "Q4_K_M"), tokenizer.encode(PROMPT).ids
    decoded = llama_cpp.quantize(quantized, tmp_path / "f32.gguf", "F32", "--allow-requantize")
    truth = llama_cpp.logits(decoded, ids)
    decoded.unlink()
    for target, name in (("hf", "hf"), ("yalm", "smol.yalm")):
        weightcast.export(quantized, tmp_path / name, target)
    assert weightcast.export(quantized, tmp_path / "ranks", "trtllm", tp=3, verify=True).verified
    ours = (
        reference_logits(in_transformers(tmp_path / "hf"), ids),
        NativeSession(tmp_path / "smol.yalm").feed(ids, all_logits=True),
    )
    for logits in ours:
        assert np.abs(logits - truth).max() < 0.01 * np.abs(truth).max()
    assert Tokenizer.from_file(str(tmp_path / "hf" / "tokenizer.json")).encode(PROMPT).ids == ids
