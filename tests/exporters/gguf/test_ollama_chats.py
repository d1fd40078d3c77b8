"""Chats in Ollama, against what transformers makes of the chat template."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from jinja2 import TemplateError
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import weightcast
from oracles.ollama import OllamaError
from support.exports import edit_json
from support.models import CHAT_TEMPLATE, reference_logits, tiny
from support.sources import plain_llama

TURN = "<|im_start|>{{ m.role }}\n%s<|im_end|>\n"
REPLY = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TEMPLATES = {
    "plain": CHAT_TEMPLATE,
    "dated-and-trimmed": (
        "{{ bos_token }}It is {{ strftime_now('%d %b %Y, or %B (%m)') }}.\n"
        "{% for m in messages %}" + TURN % "{{ m.content | trim }}" + "{% endfor %}" + REPLY
    ),
    "awkward-default-system": (
        "{% if messages[0].role != 'system' %}{{ 'Say {{ .Prompt }} \"\"\"\\n\\\\ `\\u00a0\\u200b' }}{% endif %}"
        + CHAT_TEMPLATE
    ),
    "system-in-the-last-turn": (
        "{% for m in messages if m.role != 'system' %}"
        "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('Take turns.') }}{% endif %}"
        "{% if m.role == 'user' %}[Q]{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}|"
        "{% endif %}{{ m.content }}[A]{% else %}{{ m.content }}<|endoftext|>{% endif %}{% endfor %}"
    ),
    "stripped-at-one-end": (
        "{% for m in messages %}"
        + TURN % "{{ m.content.lstrip('\\n') if m.role == 'assistant' else m.content.rstrip() }}"
        + "{% endfor %}"
        + REPLY
    ),
    "no-system": "{% if messages[0].role == 'system' %}{{ raise_exception('No system.') }}{% endif %}" + CHAT_TEMPLATE,
    "reasoning": (
        "{% for m in messages %}"
        + TURN % "{{ m.content.split('</think>')[-1].lstrip('\\n') if '</think>' in m.content else m.content }}"
        + "{% endfor %}"
        + REPLY
    ),
}
SYSTEM = {"role": "system", "content": '\tAnswer {{ .System }} with """ and `ticks`. \n'}
TURNS = [
    {"role": "user", "content": "  What is 6 x 7?\n"},
    {"role": "assistant", "content": "\n It is 42. "},
    {"role": "user", "content": "Und auf Französisch? 🙂"},
    {"role": "assistant", "content": "Quarante-deux.\n"},
    {"role": "user", "content": "Thanks"},
]
USUAL = [opening + TURNS[:length] for opening in ([], [SYSTEM]) for length in (1, 3, 5)]
REASONED = [TURNS[0], {"role": "assistant", "content": "<think>\nSix sevens.\n</think>\n\n42"}, TURNS[2]]
GREETED = TURNS[1:]
REMINDED = [*TURNS[:2], SYSTEM, TURNS[2]]


def configure(source, **settings):
    with edit_json(source / "tokenizer_config.json") as config:
        config.update(settings)


def exported(ollama, folder, template, source=None, **settings):
    source = shutil.copytree(source, folder / "source") if source else plain_llama(folder / "source")
    configure(source, chat_template=template, **settings)
    report = weightcast.export(source, folder / "m.gguf", "gguf", engine="ollama", verify=bool(settings))
    return report, ollama.create(folder / "m.Modelfile"), PreTrainedTokenizerFast.from_pretrained(source)


def text_of(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def assert_same_ids(ollama, model, tokenizer, module, messages, tolerance):
    """Ollama shows no ids, so they are judged by their number and by what the model makes of them."""
    ids = tokenizer.encode(text_of(tokenizer, messages), add_special_tokens=False)
    logits = reference_logits(module, ids)[-1].astype(np.float64)
    truth = np.sort(logits - np.log(np.exp(logits).sum()))[::-1][:5]
    # A reply of digits is whole text. The log-probabilities are those from before that constraint.
    reply = ollama.chat(model, messages, format={"type": "integer"})
    assert reply["prompt_eval_count"] == len(ids)
    assert np.abs([each["logprob"] for each in reply["logprobs"][0]["top_logprobs"][:5]] - truth).max() < tolerance


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chat_is_the_templates_own_text_or_is_refused_as_by_it(name, ollama, tmp_path):
    report, model, tokenizer = exported(ollama, tmp_path, TEMPLATES[name])
    assert report.warnings == () and "REQUIRES" not in (tmp_path / "m.Modelfile").read_text()
    for messages in [*USUAL, REASONED]:
        if name == "no-system" and messages[0] is SYSTEM:
            with pytest.raises(OllamaError, match="has no place for such a message"):
                ollama.prompt(model, messages)
        else:
            assert ollama.prompt(model, messages) == text_of(tokenizer, messages)
    if name == "system-in-the-last-turn":
        assert ollama.prompt(model, GREETED) == text_of(tokenizer, GREETED[1:])
        assert 'stop """<|endoftext|>"""' in (tmp_path / "m.Modelfile").read_text()
    else:
        assert [ollama.prompt(model, each) for each in (GREETED, REMINDED)] == [
            text_of(tokenizer, each) for each in (GREETED, REMINDED)
        ]
    if name == "plain":
        begun = tokenizer.apply_chat_template(TURNS[:2], tokenize=False, continue_final_message=True)
        assert ollama.prompt(model, TURNS[:2]) == begun


@pytest.mark.parametrize(
    ("opening", "settings"),
    [("{{ bos_token }}", {"add_bos_token": True}), ("Hi", {"add_bos_token": True, "add_eos_token": True})],
    ids=["written-by-both", "added-by-the-tokenizer-alone"],
)
def test_a_chat_has_only_the_start_token_that_the_template_writes(opening, settings, ollama, tmp_path):
    source = tiny(max_position_embeddings=256)
    _, model, tokenizer = exported(ollama, tmp_path, opening + CHAT_TEMPLATE, source.path, **settings)
    assert_same_ids(ollama, model, tokenizer, source.module, USUAL[-2], 0.03)
    weightcast.verify(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}Round {{ loop.index }}: {{ m.content }}{% endfor %}",
        "{% for m in messages %}{{ m.content | upper }}{% endfor %}",
        "{{ strftime_now('%H:%M') }}" + CHAT_TEMPLATE,
        "{% if",
    ],
    ids=["numbered", "respelled", "timed", "broken"],
)
def test_a_template_that_is_no_table_requires_the_release_that_applies_it(template, tmp_path):
    source = plain_llama(tmp_path / "source")
    configure(source, chat_template=template)
    report = weightcast.export(source, tmp_path / "m.gguf", "gguf", engine="ollama")
    modelfile = (tmp_path / "m.Modelfile").read_text()
    assert [warning.code for warning in report.warnings] == ["needs-newer-ollama"]
    assert "REQUIRES 0.30.0\n" in modelfile and "TEMPLATE" not in modelfile


def test_tools_require_a_newer_release_and_this_one_refuses_them_but_chats(ollama, tmp_path):
    template = "{% if tools %}{{ tools | tojson }}{% endif %}" + CHAT_TEMPLATE
    report, model, tokenizer = exported(ollama, tmp_path, template)
    assert report.warnings == () and ollama.ask("show", model=model)["requires"] == "0.30.0"
    assert ollama.prompt(model, USUAL[-1]) == text_of(tokenizer, USUAL[-1])
    with pytest.raises(OllamaError, match="does not support tools"):
        ollama.prompt(model, USUAL[-1], tools=[{"type": "function", "function": {"name": "add"}}])


@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM2-135M-Instruct"]
    + (["ibm-granite/granite-4.0-350m"] if os.environ.get("WEIGHTCAST_SWEEP") == "all" else []),
)
def test_a_real_model_chats(name, ollama, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    report = weightcast.export(name, tmp_path / "real.gguf", "gguf", engine="ollama", dtype="fp16")
    assert report.warnings == ()
    model, tokenizer = ollama.create(tmp_path / "real.Modelfile"), AutoTokenizer.from_pretrained(name)
    question = {"role": "user", "content": "What is the capital of France?"}
    messages = [{"role": "system", "content": "Be brief."}, *TURNS[:2], question]
    assert ollama.prompt(model, messages) == text_of(tokenizer, messages)
    module = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert_same_ids(ollama, model, tokenizer, module, messages, 0.05)
    reply = ollama.chat(model, messages, options={"num_predict": 40})
    assert "Paris" in reply["message"]["content"] and reply["done_reason"] == "stop"
    shown = ollama.ask("show", model=model)
    assert shown["license"] and shown["model_info"]["general.license"] == "apache-2.0"


def published_templates():
    converter = os.environ.get("CONVERT_HF_TO_GGUF")
    return sorted(Path(converter).parent.glob("models/templates/*.jinja")) if converter else []


@pytest.mark.parametrize("file", published_templates(), ids=lambda file: file.stem)
def test_a_published_template_is_right_or_requires_a_newer_release(file, ollama, tmp_path):
    report, model, tokenizer = exported(ollama, tmp_path, file.read_text(encoding="utf-8"))
    if "TEMPLATE" not in (modelfile := (tmp_path / "m.Modelfile").read_text()):
        assert "REQUIRES" in modelfile and "needs-newer-ollama" in [warning.code for warning in report.warnings]
        pytest.xfail("No Go template was found.")
    notes = " ".join(report.notes)
    unusual = {"reasoning in earlier": REASONED, "a greeting": GREETED, "a later system": REMINDED}
    for messages in [*USUAL, *(chat for lack, chat in unusual.items() if lack not in notes)]:
        try:
            wanted = text_of(tokenizer, messages)
        except TemplateError:
            continue
        assert ollama.prompt(model, messages) == wanted
