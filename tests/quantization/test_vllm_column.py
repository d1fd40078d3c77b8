"""vLLM computes each cell of its column in the table of engines, from the command that the export prints.

Those tests are a sweep: run `scripts/install-environment vllm`, and set WEIGHTCAST_SWEEP=all.
"""

import json
import os
import shlex
import subprocess

import numpy as np
import pytest
import torch
import transformers
from docs.test_commands import BLOCK, lines_of, own_arguments

import weightcast
from oracles import quantizers, vllm
from support.cli import run
from support.folders import edit_tensors
from support.kinds import export_cell, model_of
from support.models import IDS
from support.quantized import config_of, options_for
from support.tools import ROOT
from weightcast.exporters.serving.cells import cell, column

sweep = pytest.mark.skipif(os.environ.get("WEIGHTCAST_SWEEP") != "all", reason="WEIGHTCAST_SWEEP=all runs vLLM")
CELLS = {f"{cell.scheme} {cell.kinds[0]}": cell for cell in column("vllm")}
LOADED = {name: cell for name, cell in CELLS.items() if cell.layouts}
MAMBA = {"mamba_num_heads": 32, "mamba_head_dim": 8, "ssm_state_size": 32}
MAMBA |= {"time_step_limit": [0.0, 1e9], "use_bias": False, "use_conv_bias": True}
CONFIGS = {"llama4": {"attention_chunk_size": 128}, "ungated": MAMBA}
"""By kind: sizes that vLLM's kernels take, and Mamba as it is published, since vLLM ignores a limit on time steps."""
MOST_ERROR = 0.05
"""Of the median token, in units of the spread of its log-probabilities. A few tokens choose other experts in bf16."""
MOST_ERROR_OF_DELTA_NET = 0.15
LEAST_FILL, MOST_FILL = 0.3, 2
"""The share of a stored scale's range that the largest input may take. The scales were calibrated on other tokens."""


def in_transformers(folder, scratch):
    """Log-probabilities in fp32, from the folder's weights as we dequantise them."""
    weightcast.export(folder, scratch, "hf", quant="none", dtype="fp32")
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(scratch)(torch.tensor([IDS])).logits
    return logits[0].log_softmax(-1).numpy()


def assert_computes(command, scheme, expected, most_error=MOST_ERROR):
    found, fills = vllm.compute(command, IDS)
    errors = np.sqrt(np.mean((found - expected) ** 2, axis=1)) / expected.std(axis=1)
    assert np.median(errors) < most_error, "other log-probabilities"
    assert bool(fills) == (scheme in ("fp8-static", "nvfp4"))
    assert all(LEAST_FILL < fill < MOST_FILL for fill in fills), "a scale does not fit its activations"


@sweep
@pytest.mark.parametrize("name", LOADED)
def test_vllm_computes_what_the_table_allows(name, tmp_path):
    found = CELLS[name]
    (command,) = export_cell(found, tmp_path / "out", CONFIGS.get(found.kinds[0])).usage
    most_error = MOST_ERROR_OF_DELTA_NET if "recurrent" in found.kinds else MOST_ERROR
    assert_computes(command, found.scheme, in_transformers(tmp_path / "out", tmp_path / "floats"), most_error)


@sweep
def test_vllm_s_loader_of_dbrx_looks_for_a_parameter_that_its_class_lacks(tmp_path):
    export_cell(cell("transformers", "floats", ["other-stacks"]), tmp_path)
    command = shlex.join(["vllm", "serve", str(tmp_path), "--host", "127.0.0.1"])
    with pytest.raises(vllm.RejectedError, match=r"KeyError: .*w13_weight"):
        vllm.compute(command, IDS)


def test_the_cells_that_the_sweep_computes_are_marked_as_run():
    assert [name for name, cell in LOADED.items() if not cell.is_run] == []


@pytest.mark.parametrize("name", [name for name in CELLS if name not in LOADED])
def test_the_other_cells_are_refused(name, tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match=CELLS[name].refusal):
        export_cell(CELLS[name], tmp_path, dry_run=True)


@sweep
@pytest.mark.parametrize(
    ("case", "scheme", "options"),
    [
        ("llama", "int4-group", {"quant_exclude": ["*.down_proj", "model.layers.0.self_attn.k_proj"]}),
        ("llama", "int4-group", {"calibrate": "builtin", "calibrate_tokens": 512}),
        ("llama", "nvfp4", {"quant_exclude": "*.up_proj"}),
        ("mixtral", "fp8-block", {"quant_exclude": "*.experts"}),
        ("mixtral", "int4-group", {"quant_exclude": "*.experts"}),
        ("gpt-oss", "fp8", {"quant_exclude": "*.experts"}),
        ("qwen3-moe", "int4-group", {}),
    ],
    ids=str,
)
def test_vllm_follows_the_options(case, scheme, options, tmp_path):
    options = options_for(scheme) | options
    (command,) = weightcast.export(model_of(case).path, tmp_path / "out", "hf", engine="vllm", **options).usage
    assert_computes(command, scheme, in_transformers(tmp_path / "out", tmp_path / "floats"))


@sweep
@pytest.mark.parametrize(
    ("case", "target", "scheme", "options", "method"),
    [
        ("llama", "hf", "int4-group", {"engine": "trtllm"}, "compressed-tensors"),
        ("llama", "trtllm", "int4-group", {"tp": 2}, "compressed-tensors"),
        ("llama", "trtllm", "fp8-static", {"tp": 2}, "compressed-tensors"),
        ("llama", "hf", "fp8", {"engine": "trtllm"}, "modelopt"),
        ("mixtral", "hf", "fp8-static", {"engine": "trtllm"}, "modelopt"),
        ("mixtral", "hf", "fp8-static", {}, "compressed-tensors"),
        ("mixtral", "hf", "nvfp4-wo", {}, "modelopt"),
        ("llama", "hf", "nvfp4", {"engine": "transformers"}, "compressed-tensors"),
    ],
    ids=str,
)
def test_vllm_computes_the_codes_kept_from_another_export(case, target, scheme, options, method, tmp_path):
    weightcast.export(model_of(case).path, tmp_path / "first", target, **options_for(scheme), **options)
    (command,) = weightcast.export(tmp_path / "first", tmp_path / "out", "hf", quant="keep", engine="vllm").usage
    assert_computes(command, scheme, in_transformers(tmp_path / "first", tmp_path / "floats"))
    assert config_of(tmp_path / "out")["quantization_config"]["quant_method"] == method


@sweep
@pytest.mark.parametrize(
    ("make", "settings"), [(quantizers.gptq, {"sym": True}), (quantizers.awq, {})], ids=["gptq", "awq"]
)
def test_vllm_computes_the_codes_kept_from_another_tool(make, settings, tmp_path):
    make(model_of("llama").path, tmp_path / "first", **settings)
    (command,) = weightcast.export(tmp_path / "first", tmp_path / "out", "hf", quant="keep", engine="vllm").usage
    assert_computes(command, "int4-group", in_transformers(tmp_path / "first", tmp_path / "floats"))


@sweep
@pytest.mark.parametrize(
    ("scheme", "scale", "complaint"),
    [("fp8-static", "input_scale", "does not fit"), ("nvfp4", "weight_scale_2", "other log-probabilities")],
)
def test_an_inverted_scale_of_experts_would_be_caught(scheme, scale, complaint, tmp_path):
    (command,) = export_cell(CELLS[f"{scheme} experts"], tmp_path / "out").usage
    expected = in_transformers(tmp_path / "out", tmp_path / "floats")

    def invert(tensors):
        tensors.update({name: 1 / each for name, each in tensors.items() if name.endswith(f"w2.{scale}")})

    edit_tensors(tmp_path / "out" / "model.safetensors", invert)
    with pytest.raises(AssertionError, match=complaint):
        assert_computes(command, scheme, expected)


@sweep
def test_the_guide_ends_in_an_answer_from_a_real_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    guide = (ROOT / "docs/guides/serve-with-vllm.md").read_text(encoding="utf-8")
    export, _, serve, ask, _ = (lines_of(block)[0] for *_, block in BLOCK.findall(guide))
    exported = run(*own_arguments(export.replace("my-model", source)))
    assert exported.code == 0 and serve in exported.out
    with vllm.serving(serve) as port:
        reply = json.loads(subprocess.check_output(shlex.split(ask.replace(":8000", f":{port}")), env={}))
    (choice,) = reply["choices"]
    assert "Paris" in choice["message"]["content"] and choice["finish_reason"] == "stop", choice
