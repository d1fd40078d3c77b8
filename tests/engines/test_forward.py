from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import weightcast
from support.models import CASES, CONTEXT, IDS, VOCAB, tiny
from weightcast.engines import forward
from weightcast.engines.forward import NumpySession, attention, functions, weights


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize("case", CASES)
def test_logits_are_those_of_transformers(case):
    reference = tiny(case)
    logits = NumpySession(weightcast.load(reference.path), keep_bytes=0).feed(IDS, all_logits=True)
    assert logits.dtype == np.float32
    close(logits, reference.logits())


@pytest.mark.parametrize("case", ["gemma3", "gpt2", "mixtral", "phi3-longrope"])
def test_each_cached_step_equals_a_whole_run(case):
    reference = tiny(case)
    session = NumpySession(weightcast.load(reference.path))
    session.feed([5, 6, 7])
    session.reset()
    session.feed(IDS[:12])
    for end in range(13, 21):  # across LongRoPE's switch at 16
        close(session.feed(IDS[end - 1 : end]), reference.logits(IDS[:end])[-1:])


def test_dynamic_rope_grows_past_the_declared_context():
    reference, ids = tiny("llama-dynamic", seed=1), (IDS * 4)[: CONTEXT + 20]
    close(NumpySession(weightcast.load(reference.path)).feed(ids, all_logits=True), reference.logits(ids))


def test_long_prompts_and_large_matrices_run_in_parts(monkeypatch):
    monkeypatch.setattr(forward, "_TOKENS_AT_ONCE", 17)
    monkeypatch.setattr(weights, "_BLOCK_BYTES", 50_000)
    monkeypatch.setattr(attention, "_SCORES", 2000)
    reference = tiny("mistral-window")
    with ThreadPoolExecutor(2) as pool:
        session = NumpySession(weightcast.load(reference.path), keep_bytes=0, pool=pool)
        close(session.feed(IDS, all_logits=True), reference.logits())


@pytest.mark.parametrize(
    ("name", "activation"),
    [("gelu", "gelu-erf"), ("gelu_new", "gelu-tanh"), ("quick_gelu", "quick-gelu"), ("relu2", "relu2")],
)
def test_activations(name, activation):
    import torch
    from transformers.activations import ACT2FN

    x = np.linspace(-100, 100, 20001, dtype=np.float32)
    result = functions.ACTIVATIONS[activation](x)
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, ACT2FN[name](torch.from_numpy(x)).numpy(), rtol=1e-6, atol=2e-6)


def test_the_clamp_on_q_k_and_v():
    import copy

    reference = tiny("llama")
    clamped = replace(reference, module=copy.deepcopy(reference.module))
    for name, module in clamped.module.named_modules():
        if name.endswith(("q_proj", "k_proj", "v_proj")):
            module.register_forward_hook(lambda _module, _inputs, output: output.clamp(-0.7, 0.7))
    model = weightcast.load(reference.path)
    model = replace(model, config=model.config.map_attention(lambda attention: replace(attention, qkv_clip=0.7)))
    close(NumpySession(model).feed(IDS, all_logits=True), clamped.logits())


@pytest.mark.parametrize(
    ("ids", "message"),
    [([], "no tokens"), ([VOCAB], "outside"), ([-1], "outside"), ([1] * (CONTEXT + 1), "positions for 128")],
)
def test_impossible_input_is_refused(ids, message):
    with pytest.raises(weightcast.InputError, match=message):
        NumpySession(weightcast.load(tiny("gpt2").path)).feed(ids)
