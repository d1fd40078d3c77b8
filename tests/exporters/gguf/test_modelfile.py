"""The Modelfile of `--for ollama`, as Ollama reads it, and as a part of the export."""

import json
import subprocess

import pytest

import weightcast
from oracles.ollama import PROGRAM
from support.cli import run
from support.exports import edit_json
from support.gguf_cases import for_llama_cpp
from support.sources import plain_llama

LICENCE = '"""\nQuoted """ text """ \t\nSYSTEM """no"""\n\n\t{{ indented }} ©\n# ends in a quote"'


@pytest.fixture
def source(tmp_path):
    return plain_llama(tmp_path / "source")


def generating(source, **settings):
    (source / "generation_config.json").write_text(json.dumps(settings))


def shown(ollama, source, out):
    weightcast.export(source, out / "m.gguf", "gguf", engine="ollama")
    return ollama.ask("show", model=ollama.create(out / "m.Modelfile"))


def parameters(shown):
    pairs = [line.split(None, 1) for line in shown["parameters"].splitlines()]
    return sorted((name, json.loads(value)) for name, value in pairs)


def test_stop_strings_and_sampling_defaults_arrive_as_they_are(ollama, source, tmp_path):
    stops = ["\n\nUser:", ' "', '"""', "a\r\n\tb ", "# FROM x"]
    sampling = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 1e-05}
    generating(source, do_sample=True, repetition_penalty=1.05, stop_strings=stops, eos_token_id=[2, 0], **sampling)
    wanted = [*sampling.items(), ("repeat_penalty", 1.05)]
    wanted += [("stop", stop) for stop in ["<|im_end|>", "<|endoftext|>", *stops]]
    assert parameters(shown(ollama, source, tmp_path)) == sorted(wanted)


def test_a_model_that_does_not_sample_gets_neither_temperature_nor_ollamas_penalty(ollama, source, tmp_path):
    generating(source, do_sample=False, temperature=0.7)
    assert parameters(shown(ollama, source, tmp_path))[::2] == [("repeat_penalty", 1), ("temperature", 0)]


@pytest.mark.parametrize("stop", ['"""\nSYSTEM x', "a\u200bb"])
def test_a_stop_string_that_no_quoting_keeps_is_refused(stop, source, tmp_path):
    generating(source, stop_strings=[stop])
    command = ("export", "gguf", source, tmp_path / "m.gguf", "--for", "ollama")
    assert "Take it out of generation_config.json" in run(*command).err
    generating(source, stop_strings=[])
    assert run(*command).code == 0


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_a_licence_stays_text(encoding, line_end, ollama, source, tmp_path):
    (source / "LICENSE").write_bytes(LICENCE.replace("\n", line_end).encode(encoding))
    (source / "NOTICE").write_text("A notice.")
    (tmp_path / "secret").write_text("A file outside the model.")
    (source / "COPYING").symlink_to(tmp_path / "secret")
    found = shown(ollama, source, tmp_path)
    assert found["license"] == f"{LICENCE}\nA notice." and "system" not in found


def test_the_printed_command_takes_an_awkward_name(ollama, source, tmp_path):
    report = weightcast.export(source, tmp_path / 'My "best" $modèle\'s.gguf', "gguf", engine="ollama")
    environment = ollama.environment | {"PATH": str(PROGRAM.parent)}
    subprocess.run(["/bin/sh", "-c", report.usage[0]], env=environment, check=True, capture_output=True)
    assert ollama.ask("show", model=report.usage[1].split()[-1])["details"]["family"] == "llama"


def test_the_modelfile_is_verified_and_replaced_with_the_export(source, tmp_path):
    out, modelfile = tmp_path / "m.gguf", tmp_path / "m.Modelfile"
    modelfile.write_text("FROM mine\n")
    with pytest.raises(weightcast.InputError, match="move them away"):
        weightcast.export(source, out, "gguf", engine="ollama", force=True)
    modelfile.rename(tmp_path / "Modelfile")
    report = weightcast.export(source, out, "gguf", engine="ollama", verify=True)
    assert [file.name for file in report.files] == ["m.gguf", "m.Modelfile"]
    whole = modelfile.read_text()
    modelfile.write_text(whole.replace("assistant", "Assistant"))
    with pytest.raises(weightcast.VerificationError, match=r"m\.Modelfile"):
        weightcast.verify(out)
    modelfile.write_text(whole)
    weightcast.export(source, out, "gguf", force=True)
    assert not modelfile.exists()


def test_a_split_model_names_all_its_parts_and_the_release_that_joins_them(source, tmp_path):
    report = weightcast.export(source, tmp_path / "m.gguf", "gguf", engine="ollama", max_shard_size="100kB")
    *parts, modelfile = (file.name for file in report.files)
    lines = (tmp_path / modelfile).read_text().splitlines()
    assert len(parts) > 1 and lines[: len(parts) + 1] == [*(f"FROM ./{part}" for part in parts), "REQUIRES 0.30.0"]
    assert [warning.code for warning in report.warnings] == ["needs-newer-ollama"]


def test_a_template_that_ollama_would_replace_by_another_kind_is_refused(source, tmp_path):
    hybrid, out = for_llama_cpp("nemotron-h").path, tmp_path / "m.gguf"
    report = weightcast.export(hybrid, out, "gguf", engine="ollama", dry_run=True)
    assert "ollama-own-template" in [warning.code for warning in report.warnings]
    with edit_json(source / "tokenizer_config.json") as config:
        config["chat_template"] = "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"
    with pytest.raises(weightcast.UnsupportedError, match="template of its own"):
        weightcast.export(hybrid, out, "gguf", engine="ollama", tokenizer=source)
    weightcast.export(hybrid, out, "gguf", engine="llama.cpp", tokenizer=source)
