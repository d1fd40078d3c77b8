"""Which files of the source's folder reach an export, for every form of model and every folder target."""

import json
import shlex
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import weightcast
from support.cli import run
from support.folders import GONE, copied, edit_json, refusal
from support.models import tiny
from weightcast.exporters.server_options import local_folder

SECRET = "hf_not_a_real_token"
FORMS = {"modelled": {}, "respelled": {"model_type": GONE}, "by name": {"model_type": "nova9"}}
TOKENIZER_CODE = {
    "tokenization_own.py": "from transformers import PreTrainedTokenizerFast\nfrom .pieces import TABLE\n"
    "class Own(PreTrainedTokenizerFast): pass\n",
    "pieces.py": "TABLE = 'pieces.dat'\n",
    "pieces.dat": "a",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def exported(source, tmp_path, target="hf", **options):
    report = weightcast.export(source, tmp_path / "out", target, force=True, **options)
    return {file.name for file in report.files}


def has_secret(folder):
    return any(SECRET.encode() in file.read_bytes() for file in folder.rglob("*") if file.is_file())


@pytest.fixture(params=FORMS)
def source(request, tmp_path):
    folder = copied(tmp_path)
    edit_json(folder / "config.json", **FORMS[request.param])
    return folder


def test_what_no_consumer_loads_stays_behind_and_is_listed(source, tmp_path):
    private = ["args.json", "axolotl.yaml", "train.parquet", "train.py", "ds_config.json", "tokenizer/log.txt", "x.pt"]
    write(source, dict.fromkeys([*private, ".env", "checkpoint-5/config.json"], SECRET))
    edit_json(
        source / "config.json", _name_or_path=f"/home/{SECRET}", train_file="train.parquet", resume="checkpoint-5"
    )
    report = weightcast.export(source, tmp_path / "out", "hf", verify=True)
    assert not has_secret(tmp_path / "out") and not report.warnings
    assert all(name.partition("/")[0] in report.notes[-1] for name in private)
    assert "args.json" in exported(source, tmp_path, include=["args.json"])


def test_further_modules_and_processors_travel_and_verify_misses_them(source, tmp_path):
    save_file({"0.linear.weight": torch.ones(2, 2)}, source / "medusa_lm_head.safetensors")
    shutil.copy(source / "model.safetensors", source / "backup.safetensors")
    write(source, {"preprocessor_config.json": "{}", "custom_generate/generate.py": ""})
    names = exported(source, tmp_path, verify=True)
    assert {"medusa_lm_head.safetensors", "preprocessor_config.json", "custom_generate/generate.py"} <= names
    assert "backup.safetensors" not in names
    for name in ("weightcast.json", "medusa_lm_head.safetensors"):
        (tmp_path / "out" / name).unlink()
    with pytest.raises(weightcast.VerificationError, match="lacks the source's medusa"):
        weightcast.verify(tmp_path / "out", source)


@pytest.mark.parametrize("target", ["hf", "trtllm", "onnx"])
@pytest.mark.parametrize("is_given", [False, True])
def test_a_tokenizers_own_code_travels(target, is_given, tmp_path):
    folder = copied(tmp_path)
    write(folder, TOKENIZER_CODE | {"train.py": SECRET})
    code = {"AutoTokenizer": [None, "tokenization_own.Own"]}
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Own", auto_map=code)
    names = (
        exported(tiny().path, tmp_path, target, tokenizer=folder) if is_given else exported(folder, tmp_path, target)
    )
    assert TOKENIZER_CODE.keys() <= names and "train.py" not in names


def test_what_the_config_and_the_code_name_travels_whatever_its_size(tmp_path):
    folder = copied(tmp_path)
    auto_map = {"AutoModelForCausalLM": "org/repo--modeling_nova.Nova"}
    edit_json(folder / "config.json", model_type="nova9", auto_map=auto_map, audio={"decoder": "./audio_decoder.pt"})
    code = "from .parts.mel import f\nA = os.path.join(d, 'assets', 'mel.npz')\nB = f'{d}/voices.bin'\n# notes.txt\n"
    needed = ["parts/__init__.py", "parts/mel.py", "assets/mel.npz", "voices.bin", "audio_decoder.pt"]
    others = ["parts/unused.py", "assets/logo.png", "notes.txt"]
    write(folder, dict.fromkeys(needed + others, "") | {"modeling_nova.py": code})
    with open(folder / "audio_decoder.pt", "wb") as file:
        file.truncate(300 << 20)
    names = exported(folder, tmp_path, dry_run=True)
    assert {*needed, "modeling_nova.py"} <= names and names.isdisjoint(others)


@pytest.mark.parametrize("target", ["hf", "trtllm", "onnx"])
def test_a_vocabulary_that_weightcast_cannot_read_travels(target, tmp_path):
    folder = copied(tmp_path, "gpt2")
    (folder / "tokenizer.json").unlink()
    settings = json.dumps({"tokenizer_class": "BertTokenizer"})
    write(folder, {"vocab.txt": "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nfox\n", "tokenizer_config.json": settings})
    report = weightcast.export(folder, tmp_path / "out", target, verify=True)
    assert "no tokenizer" not in " ".join(report.notes)
    assert transformers.BertTokenizer.from_pretrained(tmp_path / "out").encode("fox") == [2, 5, 3]


@pytest.mark.parametrize("target", ["hf", "trtllm", "onnx"])
def test_a_licence_that_links_out_is_left_unless_it_is_named(target, tmp_path):
    folder = copied(tmp_path)
    write(tmp_path, {"home/key": SECRET, "source/.git/config": SECRET, "source/docs/terms": "ours"})
    for name, place in {"LICENSE": "../home/key", "LICENSES": "../home", "NOTICE": ".git/config"}.items():
        (folder / name).symlink_to(place)
    (folder / "COPYING").symlink_to("docs/terms")
    assert "COPYING" in exported(folder, tmp_path, target, include=["LIC*"])
    assert not has_secret(tmp_path / "out")
    assert "LICENSE" in exported(folder, tmp_path, target, include=["LICENSE"])


@pytest.mark.parametrize("name", ["chat_template.jinja", "preprocessor_config.json", "generation_config.json"])
def test_a_needed_file_that_links_out_is_refused_and_both_ways_out_work(name, tmp_path):
    folder = copied(tmp_path)
    write(tmp_path, {"home/key": json.dumps({"token": SECRET})})
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to(tmp_path / "home" / "key")
    assert f"--include {name}" in refusal(folder, tmp_path)
    assert name in exported(folder, tmp_path, include=[name])
    (folder / name).unlink()
    shutil.copy(tmp_path / "home" / "key", folder / name)
    assert name in exported(folder, tmp_path)


def test_a_linked_template_reaches_no_single_file_either(tmp_path):
    folder = copied(tmp_path)
    write(tmp_path, {"home/key": SECRET})
    (folder / "chat_template.jinja").symlink_to(tmp_path / "home" / "key")
    assert "is a link" in run("export", "yalm", folder, tmp_path / "a.yalm").err
    assert "is a link" in refusal(tiny().path, tmp_path, "--tokenizer", folder)


@pytest.mark.parametrize("store", ["models--a--b/blobs", "elsewhere"])
def test_links_that_lead_where_the_weights_do_are_followed(store, tmp_path):
    folder = copied(tmp_path)
    write(folder, {"LICENSE": "ours", "preprocessor_config.json": "{}"})
    expected, snapshot = exported(folder, tmp_path), tmp_path / "models--a--b" / "snapshots" / "0"
    snapshot.mkdir(parents=True)
    (tmp_path / store).mkdir()
    for number, file in enumerate(list(folder.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(tmp_path / store / str(number)))
    assert exported(snapshot, tmp_path) == expected


def test_a_named_module_travels_though_it_shares_names_with_the_model(tmp_path):
    folder = copied(tmp_path)
    save_file({"model.norm.weight": torch.ones(2)}, folder / "draft.safetensors")
    shutil.copy(folder / "model.safetensors", folder / "again.safetensors")
    edit_json(folder / "config.json", parts=["draft.safetensors", "again.safetensors"])
    names = exported(folder, tmp_path, verify=True)
    assert "draft.safetensors" in names and "again.safetensors" not in names


def test_a_config_does_not_name_its_makers_code_where_that_is_gone(tmp_path):
    folder = copied(tmp_path, "phi3")
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"})
    exported(folder, tmp_path, verify=True)
    assert "auto_map" not in (tmp_path / "out" / "config.json").read_text()
    write(folder, {"modeling_phi3.py": ""})
    assert "modeling_phi3.py" in exported(folder, tmp_path, verify=True)


def test_a_class_of_its_own_code_is_not_taken_for_its_family(tmp_path):
    folder = copied(tmp_path)
    edit_json(folder / "config.json", architectures=["Own"], auto_map={"AutoModelForCausalLM": "modeling_own.Own"})
    assert "--set auto_map=null" in run("export", "trtllm", folder, tmp_path / "ranks").err
    assert run("export", "trtllm", folder, tmp_path / "ranks", "--set", "auto_map=null", "--verify").code == 0


def test_a_run_gets_the_module_that_its_bases_config_names(tmp_path):
    base = copied(tmp_path)
    write(base, {"audio_decoder.pt": "", "other.pt": ""})
    edit_json(base / "config.json", audio_decoder="audio_decoder.pt")
    (tmp_path / "run").mkdir()
    torch.save(tiny().module.state_dict(), tmp_path / "run" / "model.pt")
    names = exported(tmp_path / "run" / "model.pt", tmp_path, config=base)
    assert [name for name in names if name.endswith(".pt")] == ["audio_decoder.pt"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_names_are_found_in_files_as_editors_save_them(encoding, tmp_path):
    folder = copied(tmp_path)
    write(folder, {"1_Pooling/config.json": "{}", "helper.py": ""})
    modules = [{"path": "1_Pooling", "type": "own.Pooling"}]
    (folder / "modules.json").write_text(json.dumps(modules, indent=1), encoding, newline="\r\n")
    (folder / "own.py").write_text("from . import helper\n", "utf-8-sig", newline="\r\n")
    assert {"1_Pooling/config.json", "own.py", "helper.py"} <= exported(folder, tmp_path, verify=True)
    assert json.loads((tmp_path / "out" / "modules.json").read_text("utf-8")) == modules


def test_a_declaration_does_not_outlive_the_codes(tmp_path):
    folder = copied(tmp_path)
    write(folder, {"quantization_config.json": "{}"})
    assert "quantization_config.json" not in exported(folder, tmp_path)
    assert load_file(tmp_path / "out" / "model.safetensors").keys() == load_file(folder / "model.safetensors").keys()


def test_the_printed_line_fits_the_model_and_its_place(tmp_path):
    folder = copied(tmp_path, "qwen3")
    write(folder, {"modules.json": '[{"path": "1_Pooling"}]', "1_Pooling/config.json": "{}", "1_Pooling/log.txt": ""})
    report = weightcast.export(folder, tmp_path / "out", "hf")
    assert "SentenceTransformer" in report.usage[0] and "text-generation" not in report.usage[0]
    assert [file.name for file in report.files if "/" in file.name] == ["1_Pooling/config.json"]
    local, (fetch,) = local_folder("s3://bucket/my model/")
    assert (shlex.split(fetch)[-2:], local) == (["s3://bucket/my model/", "./my model"], "./my model")
