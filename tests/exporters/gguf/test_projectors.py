"""The `mmproj` file of a model with vision, against llama.cpp's converter and against llama.cpp itself."""

import copy
import functools
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from gguf import GGUFReader
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer

import weightcast
from oracles import llama_cpp, llama_cpp_converter
from support.adapters import randomized
from support.folders import edit_tensors
from support.gguf_files import rewritten
from support.tools import converter_script
from support.towers import TOWERS, with_tower
from weightcast import InputError, UnsupportedError, VerificationError

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WRITTEN = [model_type for model_type in TOWERS if model_type != "llava"]
if not llama_cpp.IS_ANOTHER_BUILD:
    WRITTEN.remove("qwen4_exp")


def tensors_of(file):
    return {each.name: each.data for each in GGUFReader(file).tensors}


def keys_of(file):
    return {key: field.contents() for key, field in GGUFReader(file).fields.items() if key.startswith("clip.")}


def red_image(folder, side):
    (folder / "red.ppm").write_bytes(f"P6 {side} {side} 255\n".encode() + bytes([220, 20, 20]) * side * side)
    return folder / "red.ppm"


def describe(model, image, prompt, *flags):
    projector = model.with_name(f"mmproj-{model.name}")
    files = ("-m", model, "--mmproj", projector, "--image", image)
    return llama_cpp.run("llama-mtmd-cli", *files, "-p", prompt, "-t", 1, "--temp", 0, "--no-warmup", *flags)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    pairs = [path for each in WRITTEN for path in (with_tower(each).path, folder / f"mmproj-{each}.gguf")]
    subprocess.run([sys.executable, llama_cpp_converter.__file__, converter_script(), *pairs], capture_output=True)
    return folder


@pytest.mark.parametrize("model_type", WRITTEN)
def test_it_equals_the_converters(model_type, converted, tmp_path):
    report = weightcast.export(with_tower(model_type).path, tmp_path / "m.gguf", "gguf", verify=True)
    assert [file.name for file in report.files] == ["m.gguf", "mmproj-m.gguf"]
    assert "text-model-only" not in report.warning_codes and "--mmproj" in report.usage[0]
    failure = converted / f"mmproj-{model_type}.error"
    assert not failure.exists(), failure.read_text()[-400:]
    ours, theirs = tmp_path / "mmproj-m.gguf", converted / f"mmproj-{model_type}.gguf"
    found, wanted = tensors_of(ours), tensors_of(theirs)
    if model_type == "mistral3":  # It overlooks the embedding of a row's end where that lies under `language_model`.
        row = Tokenizer.from_file(str(with_tower(model_type).path / "tokenizer.json")).token_to_id("[IMG_BREAK]")
        wanted["v.token_embd.img_break"] = (
            with_tower(model_type).module.get_input_embeddings().weight[row].detach().numpy()
        )
    assert found.keys() == wanted.keys()
    for name, values in wanted.items():  # It rounds Gemma 3's projection to fp16.
        np.testing.assert_allclose(found[name].astype(values.dtype), values, rtol=1e-6, err_msg=name, strict=True)
    stated, expected = keys_of(ours), keys_of(theirs)
    if model_type.startswith("qwen"):  # It takes the text's epsilon, and transformers has 1e-6 in the tower.
        expected["clip.vision.attention.layer_norm_epsilon"] = float(np.float32(1e-6))
    assert {key: stated.get(key) for key in expected} == expected


@pytest.mark.parametrize("model_type", WRITTEN)
def test_llama_cpp_encodes_an_image_with_it_in_bf16(model_type, tmp_path):
    weightcast.export(with_tower(model_type).path, tmp_path / "m.gguf", "gguf", dtype="bf16")
    flags = ("-v", "-n", 1, "-c", 1024, "--image-min-tokens", 4, "--image-max-tokens", 16)
    assert "image decoded" in describe(tmp_path / "m.gguf", red_image(tmp_path, 56), "a", *flags).stderr


@pytest.mark.skipif(not llama_cpp.IS_ANOTHER_BUILD, reason="It is a sweep: see docs/reference/gguf-vision.md.")
def test_llama_cpp_names_the_colour_with_smolvlm(tmp_path):
    weightcast.export(
        snapshot_download(SMOLVLM, ignore_patterns=["onnx/*"]), tmp_path / "smol.gguf", "gguf", dtype="fp16"
    )
    projector, one_tile = tmp_path / "mmproj-smol.gguf", {"clip.vision.preproc_image_size": 512}
    rewritten(projector, tmp_path / "one-tile.gguf", one_tile).replace(projector)
    reply = describe(tmp_path / "smol.gguf", red_image(tmp_path, 512), "What colour is this image?", "-n", 8, "-c", 512)
    assert "red" in reply.stdout.lower()


@pytest.mark.parametrize("model_type", ["gemma3", "idefics3"])
def test_an_adapter_is_merged_into_the_tower(model_type, tmp_path):
    base = with_tower(model_type)
    module = randomized(get_peft_model(copy.deepcopy(base.module), LoraConfig(r=3, target_modules=["q_proj", "fc1"])))
    module.save_pretrained(tmp_path / "peft")
    weightcast.export(base.path, tmp_path / "m.gguf", "gguf", lora=tmp_path / "peft", verify=True)
    (wanted,) = (each for name, each in module.merge_and_unload().named_parameters() if "1.mlp.fc1.weight" in name)
    found = tensors_of(tmp_path / "mmproj-m.gguf")["v.blk.1.ffn_up.weight"]
    np.testing.assert_allclose(found, wanted.detach(), atol=1e-6)
    with pytest.raises(UnsupportedError, match="only for the language model"):
        weightcast.export(base.path, tmp_path / "a.gguf", "gguf-lora", lora=tmp_path / "peft")


def test_verify_compares_it_with_the_source(tmp_path):
    source = shutil.copytree(with_tower("idefics3").path, tmp_path / "source")
    weightcast.export(source, tmp_path / "m.gguf", "gguf", quant="q8_0", max_shard_size="300KB")
    (first,) = tmp_path.glob("m-00001-*.gguf")
    assert "projector" in weightcast.verify(first).steps["values"].summary
    name = "model.connector.modality_projection.proj.weight"
    edit_tensors(source / "model.safetensors", lambda tensors: tensors.update({name: tensors[name] * 1.01}))
    with pytest.raises(VerificationError, match=r"mm.model.fc.weight does not hold"):
        weightcast.verify(first, source)


def test_the_modelfile_names_both_files(tmp_path):
    report = weightcast.export(with_tower("idefics3").path, tmp_path / "m.gguf", "gguf", engine="ollama")
    assert (tmp_path / "m.Modelfile").read_text().startswith("FROM ./m.gguf\nFROM ./mmproj-m.gguf\n")
    assert "needs-newer-ollama" not in report.warning_codes
    weightcast.export(with_tower("idefics3").path, tmp_path / "m.gguf", "gguf", modalities="text", force=True)
    assert not (tmp_path / "mmproj-m.gguf").exists()


def test_a_model_that_is_known_by_name_is_calibrated(tmp_path):
    options = {"quant": "q4_0", "calibrate": ["The quick brown fox jumps over the lazy dog. " * 9], "verify": True}
    report = weightcast.export(with_tower("idefics3").path, tmp_path / "m.gguf", "gguf", **options)
    assert report.options["rounding"] == "gptq" and len(report.files) == 2


@pytest.mark.parametrize("model_type", ["idefics3", "qwen3_vl"])
def test_max_size_counts_the_projector(model_type, tmp_path):
    source, out = with_tower(model_type).path, tmp_path / "m.gguf"
    export = functools.partial(weightcast.export, source, out, "gguf", dtype="bf16", force=True)
    with pytest.raises(InputError, match="in its smallest types") as refusal:
        export(quant="auto", max_size=1000)
    least = int(re.search(r"(\d+) or more", str(refusal.value))[1])
    for size in (least, export(quant="q5_0", dry_run=True).size):
        export(quant="auto", max_size=size, verify=True)
        files = list(tmp_path.glob("*.gguf"))
        assert len(files) == 2 and 0.97 * size < sum(file.stat().st_size for file in files) <= size


def test_another_tower_is_refused_until_modalities_text(tmp_path):
    with pytest.raises(UnsupportedError, match=r'llava.*modalities="text"'):
        weightcast.export(with_tower("llava").path, tmp_path / "m.gguf", "gguf")
    report = weightcast.export(with_tower("llava").path, tmp_path / "m.gguf", "gguf", modalities="text", verify=True)
    assert [file.name for file in report.files] == ["m.gguf"]


def test_a_tower_that_lacks_a_tensor_is_refused(tmp_path):
    source = shutil.copytree(with_tower("qwen3_5").path, tmp_path / "source")
    edit_tensors(source / "model.safetensors", lambda tensors: tensors.pop("model.visual.blocks.1.attn.proj.bias"))
    with pytest.raises(InputError, match="3 whole layers"):
        weightcast.export(source, tmp_path / "m.gguf", "gguf")


def test_inspect_gives_the_verdict_on_a_wrapper_that_is_known_by_name():
    found = weightcast.inspect(with_tower("idefics3").path)
    assert found.depth == "by name" and found.targets["gguf"].facts == {"architecture": "llama"}
    assert "q4_k_m" in found.engines["llama.cpp"]
