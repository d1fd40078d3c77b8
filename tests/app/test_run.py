import io
import json
from collections import Counter

import numpy as np
import pytest

import weightcast
from support.cli import run
from support.exports import edit_safetensors, foreign_copy
from support.models import CONTEXT, CORPUS, tiny
from weightcast.cli.printing import plain
from weightcast.generation import chat, runners
from weightcast.generation.runners import open_runner
from weightcast.generation.sampling import Sampler

PROMPT = "The quick brown fox"


@pytest.fixture
def model(tmp_path):
    return foreign_copy(tmp_path, "llama", "yalm", dtype="fp32")


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny().path)


def configure(model, **changes):
    with edit_safetensors(model) as (_, metadata):
        metadata["tokenizer_config"] = json.dumps(json.loads(metadata["tokenizer_config"]) | changes)


def assert_greedy(result):
    ids = result["prompt_ids"] + result["ids"]
    assert tiny().logits(ids[:-1]).argmax(axis=1)[-len(result["ids"]) :].tolist() == result["ids"]


@pytest.mark.parametrize(
    ("target", "engine"), [("yalm", "native"), ("onnx", "onnxruntime"), ("trtllm", "numpy"), (None, "numpy")]
)
def test_every_engine_gives_the_greedy_tokens_of_transformers(tmp_path, tokenizer, target, engine):
    path = foreign_copy(tmp_path, "llama", target, dtype="fp32") if target else tiny().path
    result = run("run", path, "--prompt", PROMPT, "--max-tokens", 12, "--json").json
    assert (result["engine"], result["stop"], len(result["ids"])) == (engine, "max-tokens", 12)
    assert result["prompt_ids"] == tokenizer(PROMPT).input_ids and result["tokens_per_second"] > 0
    assert result["text"] == tokenizer.decode(result["ids"], skip_special_tokens=True)
    assert_greedy(result)


def test_without_the_extension_numpy_runs_the_file(model, monkeypatch):
    monkeypatch.setattr(runners, "available_kernels", list)
    result = run("run", model, "--prompt", PROMPT, "--max-tokens", 3, "--json").json
    assert result["engine"] == "numpy" and "compiler" in result["warnings"][0]
    assert_greedy(result)


def test_text_goes_to_stdout_and_the_rate_to_stderr(model, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(PROMPT))
    result = run("run", model, "--max-tokens", 30)
    assert result.out == plain(run("run", model, "--prompt", PROMPT, "--max-tokens", 30, "--json").json["text"]) + "\n"
    assert result.err.endswith("tokens/s\n")


def test_any_stop_id_ends_the_text_and_bos_begins_it(model):
    configure(model, add_bos=True)
    free = run("run", model, "--prompt", "", "--max-tokens", 3, "--json").json
    configure(model, stop_ids=[2, free["ids"][1]])
    stopped = run("run", model, "--prompt", "", "--json").json
    assert (stopped["prompt_ids"], stopped["ids"], stopped["stop"]) == ([1], free["ids"][:2], "stop-token")


def test_the_context_ends_the_text_and_refuses_a_longer_prompt(model):
    result = run("run", model, "--prompt", "#" * (CONTEXT - 2), "--json").json
    assert (result["stop"], len(result["ids"])) == ("context", 3)
    refused = run("run", model, "--prompt", "#" * (CONTEXT + 1))
    assert refused.code == 2 and f"context holds {CONTEXT}" in refused.err


def test_a_seed_repeats_a_sample(model):
    first, again, other = (
        run("run", model, "--prompt", PROMPT, "--max-tokens", 9, "--seed", seed, "--json").json["ids"]
        for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (0, 1, [0, 1, 0]),
        (1e-300, 1, [0, 1, 0]),
        (1, 0.5, [0, 1, 0]),
        (1, 1, [1, 6, 3]),
        (0.5, 1, [1, 36, 9]),
        (1, 0.8, [0, 6, 3]),
    ],
)
def test_sampling_follows_temperature_and_top_p(temperature, top_p, weights):
    sampler, logits = Sampler(temperature, top_p, seed=0), np.log(np.float32([0.1, 0.6, 0.3]))
    counts = Counter(sampler.sample(logits) for _ in range(2000))
    np.testing.assert_allclose([counts[id] / 2000 for id in range(3)], np.divide(weights, sum(weights)), atol=0.03)


@pytest.mark.parametrize("repeats", [1, 5])
def test_perplexity_is_that_of_transformers_window_by_window(model, tokenizer, repeats):
    import torch

    model.with_suffix(".txt").write_text(CORPUS * repeats)
    result = run("run", model, "--perplexity", model.with_suffix(".txt"), "--json").json
    ids = tokenizer(CORPUS * repeats).input_ids
    windows = [tiny().logits(ids[:-1][at : at + CONTEXT]) for at in range(0, len(ids) - 1, CONTEXT)]
    loss = torch.nn.functional.cross_entropy(torch.tensor(np.concatenate(windows)), torch.tensor(ids[1:]))
    assert result["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)
    assert result["windows"] == len(windows) and (len(windows) > 1) == (repeats > 1)


def test_a_chat_keeps_its_history(model, tokenizer, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("fox\n\ndog\n"))
    result = run("run", model, "--chat", "--system", "sun", "--max-tokens", 4, "--json").json
    assert [message["role"] for message in result["messages"]] == ["system", *("user", "assistant") * 2]
    text = tokenizer.apply_chat_template(result["messages"][:-1], add_generation_prompt=True, tokenize=False)
    assert result["prompt_ids"] == tokenizer(text).input_ids
    assert_greedy(result)


def test_a_prompt_that_extends_the_last_reuses_the_cache(model):
    runner, fed = open_runner(str(model)), []
    feed = runner.session.feed
    runner.session.feed = lambda ids: fed.append(ids) or feed(ids)
    for prompt in ([9, 10], [9, 10, 11, 12], [9, 10, 11, 12], [9, 13, 11, 12, 14]):
        assert_greedy(vars(runner.complete(prompt, Sampler(), 1, lambda text: None)))
    assert fed == [[9, 10], [11, 12], [9, 10, 11, 12], [9, 13, 11, 12, 14]]


def test_templates_have_the_helpers_of_transformers(model, tokenizer):
    template = (
        "{{ bos_token }}\n  {% for m in messages %}\n{% generation %}{{ m | tojson }}{% endgeneration %}"
        "{% break %}{% endfor %}{{ strftime_now('%Y') }}{{ eos_token }}{% if tools is not none %}!{% endif %}"
    )
    configure(model, chat_template=template)
    messages = [{"role": "user", "content": "<é>"}] * 2
    expected = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
    assert chat.render(weightcast.load(model).tokenizer, messages) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "chat template failed"),
        ("{{ 'a' * 20000000 }}", "20,000,000 characters"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "ran for more than"),
    ],
)
def test_a_bad_template_is_one_message(model, monkeypatch, template, message):
    if "ran for" in message:
        monkeypatch.setattr("weightcast.canonical.tokenizer.chat.RENDER_SECONDS", 0.5)
    configure(model, chat_template=template)
    result = run("run", model, "--chat", "--prompt", "hello")
    assert result.code == 2 and message in result.err and result.err.count("\n") == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", ""], "empty"),
        (["--prompt", "\udcff"], "not UTF-8"),
        (["--prompt", "a", "--top-p", 0], "--top-p"),
        (["--prompt", "a", "--temperature", "nan"], "--temperature"),
        (["--prompt", "a", "--system", "b"], "--chat"),
        (["--chat", "--perplexity", __file__], "neither"),
    ],
)
def test_bad_flags_are_refused(model, flags, message):
    result = run("run", model, *flags)
    assert result.code == 2 and message in result.err
