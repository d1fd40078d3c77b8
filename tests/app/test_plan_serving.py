"""What `plan` offers can be exported by the commands that it prints, and TensorRT-LLM serves it rightly."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import weightcast
from oracles import trtllm_source
from support.adapters import adapted
from support.any_class import tiny_of
from support.cli import run
from support.exports import edit_json, edit_safetensors
from support.models import tiny
from support.pytorch_backend import servable
from support.quantized import BLOCKS, options_for
from support.trtllm import tiled
from weightcast.exporters.hf.pytorch_backend import LISTED

TOKENS = {"context": 100, "batch": 3}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(source, gpus, route="pytorch", **arguments):
    found = weightcast.plan(source, gpus, **TOKENS, **arguments).deployments
    return {(each.scheme, each.tp): each for each in found if each.route == route}


def carry_out(deployment):
    """Runs the commands before the server's, but for the builder. Gives the export's result."""
    export, *builds = (shlex.split(line)[1:] for line in deployment.commands[:-1])
    result = run(*export, "--force", "--json", "--calibrate-tokens", 64)
    assert result.code == 0, (export, result.out, result.err)
    for build in builds:
        assert run(*build, "--dry-run", "--json").json["usage"] == [deployment.commands[-1]]
    return result.json


def cache_options(deployment):
    words = shlex.split(deployment.commands[-1])
    if "--extra_llm_api_options" not in words:
        return None
    return yaml.safe_load(Path(words[words.index("--extra_llm_api_options") + 1]).read_text())["kv_cache_config"]


def without_a_tokenizer():
    return shutil.copytree(tiled("llama").path, "source", ignore=shutil.ignore_patterns("tokenizer*"))


def known_by_name():
    source = shutil.copytree(tiled("llama").path, "source")
    with edit_json(Path(source, "config.json")) as config:
        config |= {"model_type": "nemotron-nas", "architectures": ["DeciLMForCausalLM"]}
    return source


def with_its_own_code():
    source = shutil.copytree(tiled("llama").path, "source")
    Path(source, "own.py").write_text("class Model: ...\n")
    with edit_json(Path(source, "config.json")) as config:
        config["auto_map"] = {"AutoModelForCausalLM": "own.Model"}
    return source


SOURCES = {
    "named as the output": lambda: shutil.copytree(tiled("mistral-window").path, "model"),
    "phi3": lambda: tiled("phi3").path,
    "mixture": lambda: tiled("qwen3-moe").path,
    "partial blocks": lambda: tiny(head_dim=32).path,
    "quantised": lambda: weightcast.export(tiny(**BLOCKS).path, "source", "hf", quant="fp8-block").output,
    "ranks": lambda: weightcast.export(tiled("llama").path, "checkpoint", "trtllm", quant="int4-group").output,
    "no tokenizer": without_a_tokenizer,
    "by name": known_by_name,
    "by name, with a class": with_its_own_code,
}
UNFORETOLD = {"little-calibration-data", "own-code-copied"}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_printed_export_runs_and_warns_as_foretold(kind):
    found = weightcast.plan(SOURCES[kind](), "H100", **TOKENS)
    assert found.deployments
    for each in found.deployments:
        codes = set(carry_out(each)["warning_codes"]) - {warning.code for warning in found.warnings}
        assert codes - UNFORETOLD <= {caveat.code for caveat in each.caveats}, each.commands


SETTINGS = {
    "llama": None,
    "mistral-window": {"max_attention_window": [11]},
    "gemma3": {"max_attention_window": [11, 128]},
    "qwen3-next": {"enable_block_reuse": False},
    "nemotron-h": {"enable_block_reuse": False},
}


@pytest.mark.parametrize("case", SETTINGS)
def test_the_server_is_told_what_it_reads_from_no_config(case):
    deployment = rows(servable(case).path, "H100")["16 bits", 1]
    carry_out(deployment)
    assert cache_options(deployment) == SETTINGS[case]


@trtllm_source.needs_source()
@pytest.mark.parametrize("case", SETTINGS)
def test_the_real_server_takes_the_line(case):
    deployment = rows(servable(case).path, "H100")["16 bits", 1]
    carry_out(deployment)
    settings = trtllm_source.serve(deployment.commands[-1].replace(" model", f" {Path.cwd()}/model"))
    assert settings["windows"] == (SETTINGS[case] or {}).get("max_attention_window", [])
    assert settings["reuses_blocks"] == (case not in ("qwen3-next", "nemotron-h"))


@pytest.mark.parametrize(
    ("source", "is_calibrated", "said"),
    [(with_its_own_code, True, "loads all of it in transformers"), (known_by_name, False, "has no class for it")],
)
def test_a_model_known_by_name_is_calibrated_where_transformers_has_its_class(source, is_calibrated, said):
    found = weightcast.plan(source(), "B200", **TOKENS)
    assert ("nvfp4" in {each.scheme for each in found.deployments}) == is_calibrated
    assert said in found.advice[-1]


def test_the_window_of_a_model_known_by_name():
    source = known_by_name()
    deployment = rows(source, "H100", overrides={"sliding_window": 20})["16 bits", 1]
    carry_out(deployment)
    assert cache_options(deployment) == {"max_attention_window": [20]}
    assert deployment.cache_bytes_per_sequence == 20 * deployment.cache_bytes_per_token


@pytest.mark.parametrize(
    ("case", "sizes", "splits"),
    [
        ("llama", {}, {1, 2}),
        ("qwen2", {"intermediate_size": 384}, {1}),
        ("qwen3-moe", {"moe_intermediate_size": 384}, {1}),
        ("llama", {"num_key_value_heads": 1}, {1}),
        ("llama", {"num_key_value_heads": 2, "head_dim": 64}, {1}),
    ],
    ids=str,
)
def test_no_split_cuts_a_block_or_copies_its_scales(case, sizes, splits):
    whole = BLOCKS | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 128}
    found = rows(tiny(case, dtype="bfloat16", **whole | sizes).path, "2xH100")
    assert {tp for scheme, tp in found if scheme == "fp8-block"} == splits
    assert ("16 bits", 2) in found


@pytest.mark.parametrize("case", ["mixtral", "qwen3-moe", "phi3"])
def test_no_row_has_scales_that_the_backend_cannot_load(case):
    assert ("fp8", 1) not in rows(tiled(case).path, "H100")


@pytest.mark.parametrize(
    "declaration", [None, {"quant_method": "fp8", "activation_scheme": "static"}], ids=["compressed-tensors", "fp8"]
)
def test_fp8_under_another_declaration_is_kept_in_the_backends(declaration):
    source = Path(weightcast.export(tiny(**BLOCKS).path, "source", "hf", **options_for("fp8-static")).output)
    assert "--quant keep" in rows(source, "H100")["fp8-static", 1].commands[0]
    (source / "hf_quant_config.json").unlink()
    with edit_json(source / "config.json") as config:
        config["quantization_config"] = declaration or config["quantization_config"]
    assert "--for trtllm --quant keep" in rows(source, "H100")["fp8-static", 1].commands[0]


@pytest.mark.parametrize(("gpus", "scheme"), [("H100", "mxfp4"), ("B200", "mxfp4"), ("A100", "16 bits")])
def test_gpt_oss_stays_in_mxfp4_where_that_runs(gpus, scheme):
    source = Path(shutil.copytree(servable("gpt-oss", intermediate_size=96).path, "source"))
    with edit_safetensors(source / "model.safetensors") as (tensors, _):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16)).byte()
            tensors[f"{name}_scales"] = torch.randint(120, 123, (experts, outputs, inputs // 32)).byte()
    with edit_json(source / "config.json") as config:
        config["quantization_config"] = {"quant_method": "mxfp4"}
    best = weightcast.plan(source, gpus).recommended
    assert best.scheme == scheme
    carry_out(best)


def test_an_adapter_on_a_quantised_base_is_not_rounded_away():
    source = weightcast.export(tiny(dtype="bfloat16").path, "source", "hf", quant="fp8").output
    adapted("llama").save_pretrained("my adapter")
    best = weightcast.plan(source, "H100", lora="my adapter").recommended
    assert best.scheme == "16 bits" and f"--lora '{Path.cwd()}/my adapter'" in best.commands[0]
    carry_out(best)
    assert "quantization_config" not in json.loads(Path("model/config.json").read_text())


def test_the_cache_gets_nine_tenths_of_the_free_memory():
    found = rows(tiny().path, "H100")["16 bits", 1]
    free = 80 * 10**9 - found.weight_bytes - found.overhead_bytes
    assert found.tokens * found.cache_bytes_per_token == pytest.approx(0.9 * free, rel=1e-5)


@pytest.mark.parametrize(("model_type", "name"), [("mistral3", "Mistral3"), ("qwen3_vl", "Qwen3VL")])
def test_multimodal_classes_have_a_route(model_type, name):
    tiny_of(model_type, f"{name}ForConditionalGeneration").save_pretrained("source")
    carry_out(weightcast.plan("source", "H100").recommended)


@trtllm_source.needs_source()
def test_the_listed_classes_are_the_releases():
    page = Path(os.environ["TENSORRT_LLM_SOURCE"], "docs/source/models/supported-models.md").read_text()
    classes = set(re.findall(r"^\| `(\w+)", page, re.MULTILINE))
    assert {name for name in classes if not name.endswith(("RewardModel", "Classification"))} == LISTED


@pytest.mark.parametrize(("case", "is_kept"), [("llama", True), ("phi3", False), ("mixtral", False)])
def test_modelopts_rows_are_kept_where_the_class_loads_them(case, is_kept):
    source = Path(weightcast.export(tiled(case).path, "source", "hf", quant="fp8").output)
    declared = {"quantization": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN", "exclude_modules": ["lm_head"]}}
    (source / "hf_quant_config.json").write_text(json.dumps(declared))
    assert (("fp8", 1) in rows(source, "H100")) == is_kept
