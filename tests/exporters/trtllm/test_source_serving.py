"""The `trtllm-serve` lines that we print, and `export hf` folders, taken through TensorRT-LLM's own Python."""

import json
import shlex

import numpy as np
import pytest

import weightcast
from oracles import trtllm_source
from support.cli import run
from support.models import IDS, tiny
from support.quantized import options_for
from support.trtllm import tiled
from weightcast.engines import trtllm_build

pytestmark = trtllm_source.needs_source()


@pytest.fixture
def build(monkeypatch, tmp_path):
    """`weightcast build` with the real builder in place of the program. Gives the printed trtllm-serve line."""

    def stream(command, folder, log):
        trtllm_source.build(shlex.join(["trtllm-build", *command[1:]]))
        return 0

    def build(source, *flags, **options):
        weightcast.export(source, tmp_path / "ckpt", "trtllm", **options)
        result = run("build", tmp_path / "ckpt", tmp_path / "my engine", "--json", *flags)
        assert result.code == 0, result.err
        return result.json["usage"][0]

    monkeypatch.setattr(trtllm_build.Build, "find_program", lambda self: "trtllm-build")
    monkeypatch.setattr(trtllm_build, "_stream", stream)
    return build


@pytest.mark.parametrize(
    "case",
    [
        "llama",
        "mixtral",
        "qwen2",
        "qwen3-moe",
        "qwen2-moe",
        "phi",
        "phi3",
        "phimoe",
        "gemma",
        "gemma2",
        "gpt2",
        "opt",
        "gptj",
        "gpt-neox",
        "falcon-7b",
        "bloom",
        "mpt",
        "cohere",
        "dbrx",
        "olmo",
        "glm",
        "starcoder2",
        "granite",
        "granitemoe",
    ],
)
def test_the_server_starts(case, build):
    settings = trtllm_source.serve(build(tiled(case).path, tp=2))
    assert (settings["ranks"], settings["max_batch_size"], settings["longest_prompt"]) == (2, 8, 127)
    assert 2 in settings["stop_ids"]


def test_a_long_prompt_reaches_the_engine(build):
    line = build(tiny(head_dim=32).path, "--max-seq-len=10000", overrides={"max_position_embeddings": 10000})
    assert trtllm_source.serve(line)["longest_prompt"] == 9999


def test_the_server_applies_gemma_3s_windows(build, tmp_path):
    model = tiny("gemma3", head_dim=32)
    windows = trtllm_source.serve(build(model.path, tp=2, pp=2))["windows"]
    np.testing.assert_allclose(trtllm_source.logits(tmp_path / "my engine", IDS, windows), model.logits(), atol=2e-4)


def test_the_oracle_notices_what_the_server_cannot_take(build, tmp_path):
    line = build(tiny(head_dim=32).path)
    with pytest.raises(trtllm_source.RejectedError, match="batch size exceeds"):
        trtllm_source.serve(line.replace(" --max_batch_size 8", ""))
    with pytest.raises(trtllm_source.RejectedError, match="No such option"):
        trtllm_source.serve(line + " --max_attention_window_size 11")
    config = tmp_path / "my engine/config.json"
    config.write_text(
        json.dumps({key: each for key, each in json.loads(config.read_text()).items() if key != "model_type"})
    )
    with pytest.raises(trtllm_source.RejectedError, match="model_type"):
        trtllm_source.serve(line)


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize(
    "case",
    [
        "llama",
        "llama-tied",
        "llama-llama3",
        "llama-yarn",
        "mistral",
        "mixtral",
        "qwen2",
        "qwen3",
        "qwen3-moe",
        "phi3",
        "phi3-longrope",
        "qwen2-moe",
        "nemotron",
        "gemma3",
    ],
)
def test_the_pytorch_backend_loads_an_hf_export(case, tp, tmp_path):
    weightcast.export(tiny(case, dtype="bfloat16", vocab_size=332).path, tmp_path, "hf")
    (name,) = json.loads((tmp_path / "config.json").read_text())["architectures"]
    assert trtllm_source.load_in_pytorch_backend(tmp_path, tp) == name


@pytest.mark.parametrize(
    ("case", "config"), [("starcoder2", {}), ("deepseek-v3", {"intermediate_size": 256, "moe_intermediate_size": 128})]
)
def test_it_finds_the_keys_that_transformers_does_not_save(case, config, tmp_path):
    weightcast.export(tiny(case, dtype="bfloat16", vocab_size=332, **config).path, tmp_path, "hf")
    (name,) = json.loads((tmp_path / "config.json").read_text())["architectures"]
    assert trtllm_source.load_in_pytorch_backend(tmp_path) == name


def test_the_line_for_an_fp8_folder(tmp_path):
    report = weightcast.export(tiny(dtype="bfloat16", vocab_size=332).path, tmp_path, "hf", **options_for("fp8-static"))
    assert trtllm_source.serve(report.usage[0])["ranks"] == 1
    assert trtllm_source.load_in_pytorch_backend(tmp_path, 2) == "LlamaForCausalLM"
