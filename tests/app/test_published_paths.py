"""Nothing that is published holds an absolute path or the user's name, and `verify` and `apply` still find all."""

import json
import shutil

import pytest

import weightcast
from support.adapters import adapted
from support.folders import edit_json
from support.models import tiny
from weightcast.runtime_formats.local_paths import RecordedPaths
from weightcast.storage.local import LocalLocation

USER = "quixote"
OUTPUTS = {"hf": "o", "trtllm": "o", "trtllm-lora": "o", "onnx": "o", "gguf": "m.gguf", "yalm": "m.yalm"}
OUTPUTS["opennmt"] = "m.pt"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """It holds a model and an adapter that note their paths, as transformers and peft do."""
    home = tmp_path / "home" / USER
    for name, value in {"HOME": home, "USERPROFILE": home, "LOGNAME": USER}.items():
        monkeypatch.setenv(name, str(value))
    source = shutil.copytree(tiny().path, home / "my models" / "base")
    edit_json(source / "config.json", _name_or_path=str(home / "downloads" / "first"))
    edit_json(source / "tokenizer_config.json", name_or_path=str(source), special_tokens_map_file=str(source / "x"))
    adapted("llama").save_pretrained(home / "adapter")
    edit_json(home / "adapter" / "adapter_config.json", base_model_name_or_path=str(source))
    (home / "few.txt").write_text("A few words.")
    return home


def assert_nothing_local(folder, tmp_path):
    files = [file for file in folder.rglob("*") if file.is_file()]
    leaks = [file.name for file in files for word in (USER, tmp_path.name) if word.encode() in file.read_bytes()]
    assert files and not leaks


@pytest.mark.parametrize("target", OUTPUTS)
def test_no_file_of_any_target_names_a_local_place(target, home, tmp_path):
    source, out = home / "my models" / "base", tmp_path / "published" / OUTPUTS[target]
    weightcast.export(source, out, target, lora=[home / "adapter"], tokenizer=source)
    assert_nothing_local(out.parent, tmp_path)
    assert weightcast.verify(out).steps["values"].status == "passed"


def test_nor_do_options_warnings_or_copied_configs(home, tmp_path):
    (tmp_path / f"scratch of {USER}").mkdir()
    source = shutil.move(home / "my models" / "base", tmp_path / f"scratch of {USER}" / "base")
    report = weightcast.export(source, tmp_path / "out", "hf", quant="fp8-static", calibrate=home / "few.txt")
    assert str(home / "few.txt") in report.warnings[-1]
    assert_nothing_local(tmp_path / "out", tmp_path)
    stored = json.loads((tmp_path / "out" / "weightcast.json").read_text())
    assert stored["job"]["source"]["path"] == "../scratch of $USER/base"
    assert stored["job"]["options"]["calibrate"] == "~/few.txt" and "~/few.txt has only" in stored["warnings"][-1]
    assert weightcast.verify(tmp_path / "out").steps["values"].status == "passed"


def test_nor_does_a_model_known_by_name(home, tmp_path):
    source = home / "my models" / "base"
    edit_json(source / "config.json", model_type="unknown", part={"_name_or_path": str(source), "a_file": str(home)})
    (source / "preprocessor_config.json").write_text(json.dumps({"_name_or_path": str(source), "size": 3}))
    weightcast.export(source, tmp_path / "out", "hf", verify=True)
    assert json.loads((tmp_path / "out" / "preprocessor_config.json").read_text())["size"] == 3
    assert_nothing_local(tmp_path / "out", tmp_path)


def test_a_project_that_is_moved_whole_verifies_and_is_up_to_date(home, monkeypatch):
    project = home / "my models"
    (project / "recipe.toml").write_text('source = "base"\n[[export]]\ntarget = "yalm"\nout = "m.yalm"\n')
    weightcast.apply(project / "recipe.toml")
    assert json.loads((project / "m.yalm.weightcast.json").read_text())["job"]["source"]["path"] == "./base"
    moved = project.rename(home / "moved")
    monkeypatch.chdir(home)
    assert weightcast.verify("moved/m.yalm").steps["values"].status == "passed"
    assert weightcast.apply(moved / "recipe.toml")[0].status == "skipped"


def test_an_export_that_is_moved_alone_asks_for_its_inputs(home, tmp_path):
    source = home / "my models" / "base"
    weightcast.export(source, home / "out", "hf", lora=home / "adapter")
    moved = (home / "out").rename(tmp_path / "moved")
    assert "give it with source=" in weightcast.verify(moved).steps["values"].summary
    with pytest.raises(weightcast.InputError, match="Give it with lora="):
        weightcast.verify(moved, source)
    assert weightcast.verify(moved, source, lora=home / "adapter").steps["values"].status == "passed"


def test_a_manifest_with_absolute_paths_verifies_and_is_up_to_date(home):
    export = 'target = "hf"\nout = "out"\nquant = "fp8-static"\ncalibrate = "few.txt"\n'
    (home / "recipe.toml").write_text(f'source = "my models/base"\n[[export]]\n{export}')
    weightcast.apply(home / "recipe.toml")
    stored = json.loads((home / "out" / "weightcast.json").read_text())
    stored["job"]["source"]["path"] = str(home / "my models" / "base")
    stored["job"]["options"]["calibrate"] = str(home / "few.txt")
    (home / "out" / "weightcast.json").write_text(json.dumps(stored))
    assert weightcast.apply(home / "recipe.toml")[0].status == "skipped"
    assert weightcast.verify(home / "out").steps["values"].status == "passed"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Add --lora {home}/my models/tuned.", "Add --lora ../my models/tuned."),
        ("{home}/my models/base/config.json lacks a key.", "../my models/base/config.json lacks a key."),
        ("It was made for '/srv/team/sancho/llama'.", "It was made for 'llama'."),
        (r"It was made for C:\Users\sancho\llama", "It was made for llama"),
        (f"../{USER}/base is used.", "../$USER/base is used."),
        ("</s>, a/b and hf://a/b stay, as does 1 / 2.", "</s>, a/b and hf://a/b stay, as does 1 / 2."),
    ],
)
def test_paths_in_messages(message, expected, home):
    paths = RecordedPaths(LocalLocation(home / "out"))
    assert paths.in_message(message.format(home=home), [str(home / "my models" / "base")]) == expected
