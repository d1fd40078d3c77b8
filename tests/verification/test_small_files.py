"""Faults in the files beside the weights. None has a manifest to give it away."""

import json
import shutil

import pytest

import weightcast
from support.adapters import adapted
from support.exports import foreign_copy, source_of
from support.folders import copied
from support.models import tiny
from support.quantized import options_for


def in_json(name, change):
    def plant(out):
        values = json.loads((out / name).read_text())
        change(values)
        (out / name).write_text(json.dumps(values))

    return plant


def in_genai(*path, value):
    def change(values):
        for key in path[:-1]:
            values = values[key]
        values[path[-1]] = value

    return in_json("genai_config.json", change)


def beside(ending, change):
    def plant(out):
        file = out.with_name(out.stem + ending)
        file.write_text(change(file.read_text())) if change else file.unlink()

    return plant


TRUNCATION = {"direction": "Right", "max_length": 4000, "strategy": "LongestFirst", "stride": 0}
IN_FOLDERS = {
    "decoder": in_json("tokenizer.json", lambda spec: spec.update(decoder=None)),
    "truncation": in_json("tokenizer.json", lambda spec: spec.update(truncation=TRUNCATION)),
    "end token": in_json("tokenizer_config.json", lambda config: config.update(eos_token="<|endoftext|>")),
    "start token": in_json("tokenizer_config.json", lambda config: config.update(bos_token="<|endoftext|>")),
    "chat template is missing": in_json("tokenizer_config.json", lambda config: config.pop("chat_template")),
}
FAULTS = [
    *((target, named, plant) for target in ("hf", "trtllm", "onnx") for named, plant in IN_FOLDERS.items()),
    *((target, "no tokenizer", lambda out: (out / "tokenizer.json").unlink()) for target in ("hf", "onnx")),
    ("onnx", "filename", in_genai("model", "decoder", "filename", value="other.onnx")),
    ("onnx", "bos_token_id", in_genai("model", "bos_token_id", value=7)),
    ("onnx", "past_key_names", in_genai("model", "decoder", "inputs", "past_key_names", value="past.%d")),
    ("onnx", "past_present_share_buffer", in_genai("search", "past_present_share_buffer", value=True)),
    ("onnx", "max_length", in_genai("search", "max_length", value=10**6)),
    ("opennmt", "model must be", beside(".yaml", lambda text: text.replace('.pt"', '-old.pt"'))),
    ("opennmt", "src_subword_model", beside(".yaml", lambda text: text.replace(".bpe.model", ".other.model"))),
    ("opennmt", "transforms lacks", beside(".yaml", lambda text: text.replace('"onmt_tokenize"', ""))),
    ("opennmt", "not valid YAML", beside(".yaml", lambda text: text + "a: [")),
    ("opennmt", r"vocab\.txt", beside(".vocab.txt", lambda text: "")),
    ("opennmt", "subword model beside it is none", beside(".bpe.model", None)),
]


@pytest.mark.parametrize(
    ("target", "named", "plant"), FAULTS, ids=lambda value: value if isinstance(value, str) else ""
)
def test_the_fault_is_caught_and_named(target, named, plant, tmp_path):
    out = foreign_copy(tmp_path, "llama", target)
    plant(out)
    with pytest.raises(weightcast.VerificationError, match=named):
        weightcast.verify(out, source_of("llama").path)


@pytest.mark.parametrize(("target", "name", "stray"), [("hf", "out", "out/old.bin"), ("opennmt", "m.pt", "m.old.yaml")])
def test_files_that_the_manifest_does_not_list_are_mentioned(target, name, stray, tmp_path):
    weightcast.export(source_of("llama").path, tmp_path / name, target)
    (tmp_path / "unrelated").touch()
    assert not weightcast.verify(tmp_path / name, checksums_only=True).steps["checksums"].not_checked
    (tmp_path / stray).touch()
    (remark,) = weightcast.verify(tmp_path / name, checksums_only=True).steps["checksums"].not_checked
    assert stray.rpartition("/")[2] in remark


def test_a_changed_source_is_named_after_calibration_too(tmp_path):
    source = copied(tmp_path)
    weightcast.export(source, tmp_path / "out", "hf", **options_for("fp8-static"))
    with pytest.raises(weightcast.VerificationError, match="eps"):
        weightcast.verify(tmp_path / "out", overrides={"rms_norm_eps": 0.5})
    shutil.copy(tiny(seed=1).path / "model.safetensors", source)
    with pytest.raises(weightcast.VerificationError, match="has changed since"):
        weightcast.verify(tmp_path / "out")


def test_a_second_adapter_that_has_changed_is_named(tmp_path):
    adapters = [tmp_path / "first", tmp_path / "second"]
    for folder in adapters:
        adapted("llama").save_pretrained(folder)
    weightcast.export(tiny().path, tmp_path / "out", "hf", lora=adapters)
    adapted("llama", lora_alpha=3).save_pretrained(adapters[1])
    with pytest.raises(weightcast.VerificationError, match="has changed since"):
        weightcast.verify(tmp_path / "out")


@pytest.mark.parametrize(("target", "name"), [("trtllm", "out"), ("yalm", "m.yalm"), ("hf", "out")])
def test_a_source_that_has_changed_is_not_taken_for_a_wrong_export(target, name, tmp_path):
    source = copied(tmp_path)
    weightcast.export(source, tmp_path / name, target)
    with pytest.raises(weightcast.VerificationError, match="eps"):
        weightcast.verify(tmp_path / name, overrides={"rms_norm_eps": 0.5})
    shutil.copy(tiny(seed=1).path / "model.safetensors", source)
    with pytest.raises(weightcast.VerificationError, match="has changed since"):
        weightcast.verify(tmp_path / name)
