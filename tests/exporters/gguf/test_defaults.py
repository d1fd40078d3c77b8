"""With no flags, llama.cpp runs the source's model on the source's tokens, or the export names the flag to add."""

import shlex
import shutil

import pytest
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

import weightcast
from oracles import llama_cpp
from support.cli import run
from support.exports import edit_json
from support.gguf_cases import for_llama_cpp
from support.gguf_files import value_of
from support.models import CONTEXT, IDS, tiny
from support.vocabularies import TEXTS, byte_level, write_sentencepiece
from weightcast.canonical.parts.attention import Attention

TEMPLATES = {"default": "plain {{ messages }}", "tool_use": "tools {{ tools }}", "rag": "documents"}


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(tiny().path, tmp_path / "source")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "model.gguf"


def advised(result):
    """The last --set of a refusal, as arguments."""
    assert result.code == 2
    return shlex.split(result.err[result.err.rindex("--set") :].strip().removesuffix("."))


def with_stop_ids(source, ids):
    with edit_json(source / "generation_config.json") as settings:
        settings["eos_token_id"] = ids


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("mistral-window", {}),
        ("starcoder2", {}),
        ("phi3", {"sliding_window": 11}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1}),
    ],
)
def test_the_context_ends_at_a_window_that_llama_cpp_does_not_apply(case, changes, out):
    model = for_llama_cpp(case, **changes)
    [warning] = weightcast.export(model.path, out, "gguf", verify=True).warnings
    key = f"{value_of(out, 'general.architecture')}.context_length"
    assert value_of(out, key) == 11 and "sliding-window" in warning
    assert abs(llama_cpp.logits(out, IDS[:11]) - model.logits()[:11]).max() < 3e-3 * abs(model.logits()).max()
    again = weightcast.load(out).config
    assert again.context == (CONTEXT if again.first(Attention).window else 11)

    assert run("export", "gguf", model.path, out, "--drop", "sliding-window", "--verify", "--force").code == 0
    assert value_of(out, key) == CONTEXT


def test_a_window_that_llama_cpp_applies_leaves_the_context_whole(out):
    weightcast.export(for_llama_cpp("gemma3").path, out, "gguf")
    assert value_of(out, "gemma3.context_length") == CONTEXT


@pytest.mark.parametrize("saved_as", ["list", "files", "object"])
def test_named_chat_templates_pass_through(saved_as, source, out, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template = TEMPLATES
    if saved_as == "files":
        tokenizer.save_pretrained(source)
    elif saved_as == "list":
        (source / "chat_template.jinja").unlink(missing_ok=True)
        with edit_json(source / "tokenizer_config.json") as config:
            config["chat_template"] = [{"name": name, "template": text} for name, text in TEMPLATES.items()]
    given = {"tokenizer": tokenizer} if saved_as == "object" else {}
    assert not weightcast.export(source, out, "gguf", verify=True, **given).warnings
    assert sorted(value_of(out, "tokenizer.chat_templates")) == ["rag", "tool_use"]
    assert value_of(out, "tokenizer.chat_template.tool_use") == TEMPLATES["tool_use"]
    assert not weightcast.export(out, tmp_path / "back", "hf", verify=True).warnings
    assert AutoTokenizer.from_pretrained(tmp_path / "back").chat_template == TEMPLATES


def appending(source, template):
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    special = [(token.content, id) for id, token in tokenizer.get_added_tokens_decoder().items()]
    spellings = [tokenizer.id_to_token(id) for id in range(3)]
    tokenizer.post_processor = processors.TemplateProcessing(template.format(*spellings), special_tokens=special)
    tokenizer.save(str(source / "tokenizer.json"))
    with edit_json(source / "tokenizer_config.json") as config:
        config.pop("add_bos_token", None)
    return tokenizer


@pytest.mark.parametrize("template", ["$A {2}", "{1} $A {2}", "$A {0}"])
def test_a_token_that_the_tokenizer_appends_passes_through(template, source, out, tmp_path):
    wanted = appending(source, template).encode("the cat").ids
    (source / "chat_template.jinja").write_text("{{ messages }}")
    with_stop_ids(source, [2, 0])
    assert not weightcast.export(source, out, "gguf", verify=True).warnings
    assert llama_cpp.tokenize(out, "the cat") == wanted
    weightcast.export(out, tmp_path / "back", "hf", verify=True)
    back = AutoTokenizer.from_pretrained(tmp_path / "back")
    assert (back("the cat").input_ids, back.eos_token_id) == (wanted, 2)


def test_add_eos_token_is_written(source, out):
    with edit_json(source / "tokenizer_config.json") as config:
        config["add_eos_token"] = True
    assert not weightcast.export(source, out, "gguf", verify=True).warnings
    assert llama_cpp.tokenize(out, "the cat")[-1] == 2


def test_verify_notices_a_template_or_an_appended_token_that_the_file_lacks(source, out):
    weightcast.export(source, out, "gguf")
    appending(source, "$A {2}")
    assert "appends" in run("verify", out, "--source", source).err
    shutil.copy(tiny().path / "tokenizer.json", source)
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "rag.jinja").write_text("documents")
    assert "template rag" in run("verify", out, "--source", source).err


def test_what_llama_cpp_cannot_append_is_refused(source, out):
    appending(source, "$A {2} {0}")
    assert "--tokenizer" in run("export", "gguf", source, out).err
    assert run("export", "gguf", source, out.with_name("other.gguf"), "--tokenizer", tiny().path).code == 0
    wanted = appending(source, "$A {1}").encode("the cat").ids
    (source / "chat_template.jinja").write_text("{{ messages }}")
    assert run("export", "gguf", source, out, *advised(run("export", "gguf", source, out))).code == 0
    assert llama_cpp.tokenize(out, "the cat") == wanted


@pytest.mark.parametrize("count", [4, 6])
def test_llama_cpp_stops_at_every_stop_id(count, source, out):
    ids = [2, *range(40, 39 + count)]
    with_stop_ids(source, ids)
    assert not weightcast.export(source, out, "gguf", verify=True).warnings
    assert set(ids) <= set(llama_cpp.stop_ids(out))


def test_more_stop_ids_than_keys_are_refused(source, out):
    with_stop_ids(source, [2, *range(40, 47)])
    refusal = run("export", "gguf", source, out)
    assert "run past 45, 46" in refusal.err
    assert run("export", "gguf", source, out, *advised(refusal), "--verify").code == 0
    assert {2, *range(40, 45)} <= set(llama_cpp.stop_ids(out))


def test_a_model_that_fills_in_code_keeps_the_keys_of_its_prompts(source, out, tmp_path):
    byte_level(size=330, special=["<a>", "<b>", "</s>", "<|fim_prefix|>"]).save(str(source / "tokenizer.json"))
    with_stop_ids(source, [2, *range(40, 44)])
    assert "run past 43" in run("export", "gguf", source, out).err


@pytest.mark.parametrize("layout", ["hf", "yalm"])
def test_a_model_without_an_end_token_is_refused_until_it_is_given(layout, source, out, tmp_path):
    for file in [*source.glob("*token*"), source / "generation_config.json"]:
        file.unlink()
    byte_level(size=330).save(str(source / "tokenizer.json"))
    with edit_json(source / "config.json") as config:
        config["eos_token_id"] = None
    if layout == "yalm":
        source = weightcast.export(source, tmp_path / "model.yalm", "yalm", profile="extended").output
    assert advised(run("export", "gguf", source, out)) == ["--set", "eos_token_id=N"]
    assert run("export", "gguf", source, out, "--set", "eos_token_id=7", "--verify").code == 0
    assert llama_cpp.stop_ids(out) == [7]


def test_a_model_without_a_tokenizer_is_refused_until_it_is_given(source, out):
    for file in source.glob("tokenizer*"):
        file.unlink()
    refusal = run("export", "gguf", source, out)
    assert refusal.code == 2 and "--tokenizer" in refusal.err and not out.exists()
    assert run("export", "gguf", source, out, "--tokenizer", tiny().path, "--verify").code == 0


@pytest.mark.parametrize("leading_space", [True, False])
def test_sentencepiece_s_user_defined_pieces_stay_whole(leading_space, out, tmp_path):
    """Mistral's tokenizer.model.v3 has such."""
    file, pieces = tmp_path / "tokenizer.model.v3", ["[REFERENCE_DOC_0]", "<a|b>", "\n", "7"]
    theirs = write_sentencepiece(
        file, user_defined_symbols=pieces, control_symbols=["[INST]"], add_dummy_prefix=leading_space
    )
    model = tiny(vocab_size=600, num_hidden_layers=1).path
    report = weightcast.export(model, out, "gguf", tokenizer=file, verify=True)
    assert ("leading-space-differs" in report.warning_codes) == leading_space
    exact = [*TEXTS, "see[REFERENCE_DOC_0]", "1776\nx <a|b>", *([] if leading_space else ["<a|b>x[REFERENCE_DOC_0] y"])]
    for text in exact:
        assert llama_cpp.tokenize(out, text) == theirs.encode(text, add_bos=True), text


@pytest.mark.parametrize(
    ("architecture", "file"),
    [
        ("Qwen3ForCausalLM", "modules.json"),
        ("Qwen3Model", "1_Pooling/config.json"),
        ("Qwen3ForSequenceClassification", None),
    ],
)
def test_an_embedding_model_is_not_written_as_a_generator(architecture, file, out, tmp_path):
    source = shutil.copytree(tiny("qwen3", tie_word_embeddings=True).path, tmp_path / "embedder")
    with edit_json(source / "config.json") as config:
        config["architectures"] = [architecture]
    if file:
        (source / file).parent.mkdir(exist_ok=True)
        (source / file).write_text("[]")
    for given in (source, source / "model.safetensors"):
        with pytest.raises(weightcast.UnsupportedError, match="not a text generator"):
            weightcast.export(given, out, "gguf")
