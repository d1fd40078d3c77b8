"""What the export writes besides weights, warns of and refuses."""

import json
import shlex
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import weightcast
from oracles import trtllm
from support.cli import run
from support.models import IDS, LLAMA3, ORIGINAL, tiny
from support.trtllm import windows_of
from weightcast.exporters.trtllm import EXPORTER
from weightcast.exporters.trtllm.serving import build_commands
from weightcast.tensors.compose import from_array
from weightcast.tensors.stored import Stored

YARN = ORIGINAL | {"rope_type": "yarn", "factor": 8.0}


def refusal(case, out, *flags, **config):
    settings = [f"--set={key}={json.dumps(value)}" for key, value in config.items()]
    result = run("export", "trtllm", tiny(case).path, out / "refused", *flags, *settings)
    assert result.code == 2 and not any(out.iterdir())
    return result.err


def warnings(case, out, **config):
    found = weightcast.export(tiny(case).path, out, "trtllm", overrides=config, dry_run=True).warnings
    return tuple(warning for warning in found if warning.code != "trtllm-head-size")


@pytest.mark.parametrize(
    ("case", "flags", "message"),
    [
        ("llama", "--tp 8", "--tp 8 does not divide the 12 attention heads. These --tp values work: 1, 2, 4."),
        ("llama", "--tp 3", "neither a divisor nor a multiple of the 2 kv heads"),
        ("llama", "--tp 6", "--tp 6 does not divide the MLP width of 272"),
        ("llama", "--tp 0", "--tp must be 1 or more"),
        ("llama", "--pp 4", "more stages than the model has layers (3)"),
        ("llama", "--tp 2 --moe-ep 2", "this model has none"),
        ("mixtral", "--tp 4 --moe-ep 2 --moe-tp 4", "must equal --tp"),
        ("mixtral", "--tp 2 --moe-tp 4", "must equal --tp"),
        ("mixtral", "--tp 4 --moe-ep 3", "must equal --tp"),
        ("qwen3-moe", "--tp 4 --moe-ep 4", "the 6 experts. With --tp 4, these --moe-ep values work: 1, 2."),
        ("qwen3-moe", "--tp 6", "With --tp 6, these --moe-ep values work: 3, 6."),
        ("phi", "--pp 2", "PhiForCausalLM has no pipeline stages"),
        ("phi3-longrope", "--pp 2", "Phi3ForCausalLM has no pipeline stages"),
        ("gpt1", "--pp 2", "OPTForCausalLM has no pipeline stages"),
    ],
)
def test_impossible_splits(case, flags, message, tmp_path):
    assert message in refusal(case, tmp_path, *flags.split())


@pytest.mark.parametrize(
    ("case", "config", "message"),
    [
        ("llama", {"rope_scaling": YARN | {"truncate": False}}, "truncate=false"),
        ("llama", {"hidden_act": "quick_gelu"}, "quick-gelu"),
        ("mixtral", {"hidden_act": "relu"}, "relu"),
        ("phi", {"layer_norm_eps": 1e-3}, "a norm epsilon of 0.001"),
        ("phi", {"rope_scaling": LLAMA3}, "--drop rope-scaling"),
        ("phi3-longrope", {"rope_parameters.attention_factor": 2.0}, "longrope attention factor of 2"),
        ("gemma3", {"rope_parameters.full_attention": YARN | {"rope_theta": 1e6}}, "export hf"),
        ("gemma3", {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}, "every nth layer"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "mixed-layers"),
    ],
    ids=str,
)
def test_what_no_class_expresses(case, config, message, tmp_path):
    assert message in refusal(case, tmp_path, **config)


@pytest.mark.parametrize(
    ("case", "config", "message"),
    [
        ("qwen3", {"attention_bias": True}, "output-bias"),
        ("qwen3-moe", {"mlp_only_layers": [1]}, "mixed-layers"),
    ],
    ids=str,
)
def test_tensors_that_no_class_holds(case, config, message, tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match=f"{message}.*export hf"):
        weightcast.export(tiny(case, **config).path, tmp_path, "trtllm")


def test_caveats(tmp_path):
    assert warnings("llama", tmp_path) == warnings("qwen3", tmp_path) == ()
    assert warnings("mistral", tmp_path, sliding_window=128) == ()
    assert "tanh form of GELU" in warnings("llama", tmp_path, hidden_act="gelu")[0]
    assert "epsilon of 1e-05, not this model's 1e-06" in warnings("qwen3", tmp_path, rms_norm_eps=1e-6)[0]
    assert "only up to 11 tokens" in warnings("mistral-window", tmp_path)[0]
    assert "from serve.yaml" in warnings("gemma2", tmp_path)[0]


@pytest.mark.parametrize(("case", "sizes"), [("llama", []), ("mistral-window", [11]), ("gemma2", [11, 128])])
def test_windows_go_to_the_server(case, sizes, tmp_path):
    weightcast.export(tiny(case).path, tmp_path, "trtllm")
    assert windows_of(tmp_path) == sizes


@pytest.mark.parametrize(
    ("dtype", "options", "noted"),
    [("float32", {}, True), ("float32", {"dtype": "fp32"}, False), ("float16", {}, False)],
)
def test_an_fp32_source_gets_a_note(dtype, options, noted, tmp_path):
    report = weightcast.export(tiny(dtype=dtype).path, tmp_path, "trtllm", dry_run=True, **options)
    assert any('dtype="fp16" or bf16' in note for note in report.notes) == noted


def test_the_builder_is_given_a_local_folder():
    fetch, build = build_commands("s3://bucket/runs/my ckpt/", 128)
    assert shlex.split(fetch) == ["aws", "s3", "sync", "s3://bucket/runs/my ckpt/", "./my ckpt"]
    assert shlex.split(build)[1:5] == ["--checkpoint_dir", "./my ckpt", "--output_dir", "./my ckpt-engine"]
    assert shlex.split(*build_commands("ckpt.json", 128))[2] == "ckpt.json/"


def test_valid_tp_values_are_among_the_facts():
    facts = {case: EXPORTER.facts(weightcast.load(tiny(case).path)) for case in ("llama", "qwen3-moe")}
    assert facts == {"llama": {"tp": [1, 2, 4]}, "qwen3-moe": {"tp": [1, 2, 4, 6, 12]}}


def test_the_folder_and_its_command(tmp_path):
    out = tmp_path / "my ckpt"
    report = weightcast.export(tiny("llama", eos_token_id=[2, 5]).path, out, "trtllm", tp=2)
    assert {"tokenizer.json", "tokenizer_config.json", "rank1.safetensors"} <= {path.name for path in out.iterdir()}
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [2, 5]
    assert shlex.split(report.usage[0])[:5] == [
        "trtllm-build",
        "--checkpoint_dir",
        str(out),
        "--output_dir",
        f"{out}-engine",
    ]
    assert "export hf" in report.notes[0]


def test_a_tokenizer_is_optional(tmp_path):
    source = shutil.copytree(tiny().path, tmp_path / "source", ignore=shutil.ignore_patterns("tokenizer*"))
    report = weightcast.export(source, tmp_path / "out", "trtllm")
    assert "tokenizer=" in report.notes[-1] and not list(tmp_path.glob("out/tokenizer*"))


@pytest.mark.parametrize("case", ["llama-biases", "mixtral"])
def test_all_ranks_share_one_read_of_the_source(case, tmp_path, monkeypatch):
    model, produce, counts = weightcast.load(tiny(case).path), Stored.produce, Counter()

    def counted(self, row, column, out):
        counts[self.label] += out.size
        produce(self, row, column, out)

    monkeypatch.setattr(Stored, "produce", counted)
    weightcast.export(model, tmp_path, "trtllm", tp=4, pp=2, threads=1)
    assert model.parameters <= counts.total() < 1.01 * model.parameters  # A row on the edge of a piece is read twice.


def test_the_dtype_is_the_sources_but_routers_stay_fp32(tmp_path):
    source = tiny("mixtral", dtype="float16")
    weightcast.export(source.path, tmp_path, "trtllm", tp=2)
    np.testing.assert_allclose(trtllm.logits(tmp_path, IDS), source.logits(), atol=2e-4)
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float16"


@pytest.mark.parametrize(("value", "message"), [(1e5, "--dtype bf16"), (np.nan, "NaN")])
def test_a_value_that_fp16_cannot_hold_stops_the_last_rank_too(value, message, tmp_path):
    source = shutil.copytree(tiny().path, tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.2.mlp.down_proj.weight"][-1, -1] = value
    save_file(tensors, source / "model.safetensors")
    result = run("export", "trtllm", source, tmp_path / "out", "--tp=4", "--pp=2", "--dtype=fp16")
    assert result.code == 2 and "layers.2.mlp.down_proj" in result.err and message in result.err
    assert list(tmp_path.iterdir()) == [source]


def test_bf16_subnormals_keep_their_bits(tmp_path):
    model, name = weightcast.load(tiny(dtype="bfloat16").path), "layers.0.attn.o.weight"
    bits = (np.arange(model[name].size) % 0x80).astype(np.uint16).reshape(model[name].shape)
    subnormals = from_array(bits.view(model.dtype))
    weightcast.export(replace(model, tensors={**model.tensors, name: subnormals}), tmp_path, "trtllm", tp=2)
    ranks = [
        load_file(tmp_path / f"rank{t}.safetensors")["transformer.layers.0.attention.dense.weight"] for t in (0, 1)
    ]
    np.testing.assert_array_equal(np.hstack(ranks).view(np.uint16), bits)


def test_the_oracle_notices_swapped_ranks(tmp_path):
    weightcast.export(tiny().path, tmp_path, "trtllm", tp=2)
    ranks = [load_file(tmp_path / f"rank{rank}.safetensors") for rank in range(2)]
    name = "transformer.layers.2.attention.dense.weight"
    for rank in range(2):
        save_file(ranks[rank] | {name: ranks[1 - rank][name]}, tmp_path / f"rank{rank}.safetensors")
    assert np.abs(trtllm.logits(tmp_path, IDS) - tiny().logits()).max() > 0.1
