"""The original converters' command lines give the bytes of the matching `export`."""

import re
import shlex
from pathlib import Path

import pytest

from support.cli import run
from support.folders import assert_computes
from support.models import tiny

TILED = {"intermediate_size": 320}


def files(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def line(text, source):
    return shlex.split(text.replace("SRC", shlex.quote(str(source.path))))


@pytest.mark.parametrize(
    ("model", "theirs", "ours"),
    [
        ({}, "trtllm --model_dir SRC", "trtllm SRC tllm_checkpoint --dtype fp16"),
        ({"dtype": "bfloat16"}, "trtllm --meta_ckpt_dir SRC --output_dir o --dtype auto", "trtllm SRC o"),
        (
            {},
            "trtllm --model_dir=SRC --output_dir o --tp 2 --pp_size 3 --dtype float32 --workers 4 --load_model_on_cpu "
            "--use_parallel_embedding --embedding_sharding_dim 1 --moe_tp_size 2",
            "trtllm SRC o --tp 2 --pp 3 --parallel-embedding hidden",
        ),
        (
            {"case": "mixtral"},
            "trtllm --model_dir SRC --output_dir o --tp_size 4 --moe_tp_size -1 --moe_ep_size 2",
            "trtllm SRC o --tp 4 --moe-ep 2 --dtype fp16",
        ),
        (TILED, "trtllm --model_dir SRC --output_dir o --use_weight_only", "trtllm SRC o --quant int8-wo"),
        (
            TILED,
            "trtllm --model_dir SRC --output_dir o --use_weight_only --weight_only_precision int4",
            "trtllm SRC o --quant int4-wo",
        ),
        ({}, "yalm m.yalm SRC", "yalm SRC m.yalm --profile upstream --dtype fp16"),
        ({}, "yalm --dtype fp8 m.yalm SRC", "yalm SRC m.yalm --profile upstream --dtype fp8"),
        ({}, "opennmt --model_dir SRC --output m.pt", "opennmt SRC m.pt --dtype fp16 --format pytorch"),
        (
            {},
            "opennmt --model_dir SRC --tokenizer_model SRC/tokenizer.json --output m.pt "
            "--format safetensors --nshards 2",
            "opennmt SRC m.pt --tokenizer SRC/tokenizer.json --dtype fp16 --format safetensors --shards 2",
        ),
    ],
    ids=str,
)
def test_same_bytes_as_export(model, theirs, ours):
    assert run("export", *line(ours, tiny(**model))).code == 0
    expected = files(Path())
    result = run("compat", *line(theirs, tiny(**model)))
    assert result.code == 0 and "Wrote" in result.out, result.err
    assert files(Path()) == expected


def commands_in(message):
    return [shlex.split(text)[1:] for text in re.findall(r"`(weightcast export [^`]*)`", message)]


@pytest.mark.parametrize("case", ["llama-llama3", "llama-yarn"])
def test_yalm_refuses_rope_scaling_and_names_both_exports(case):
    result = run("compat", "yalm", "my model.yalm", tiny(case).path, "--dtype", "fp32")
    assert result.code == 2 and not files(Path())
    exact, lossy = commands_in(result.err)
    assert run(*exact).code == 0
    assert_computes(Path("my model.yalm"), tiny(case).logits())
    assert "Profile: upstream" in run(*lossy, "--force").err


def test_a_refusal_that_names_a_flag_gives_the_command_that_takes_it():
    result = run("compat", "opennmt", "--model_dir", tiny("mistral-window").path, "--output", "m.pt")
    assert result.code == 2 and "--drop sliding-window" in result.err
    assert run(*commands_in(result.err)[0], "--drop", "sliding-window").code == 0


def test_a_precision_alone_is_not_ignored_in_silence():
    result = run("compat", "trtllm", "--model_dir", tiny().path, "--weight_only_precision")
    assert result.code == 0 and "no effect without --use_weight_only" in result.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trtllm --model_dir SRC --smoothquant 0.5 --per_token", "does not take --smoothquant, --per_token."),
        ("trtllm --model_dir SRC -sq 0.5 --cp_size=2", "does not take -sq, --cp_size."),
        ("trtllm --model_dir SRC --use_weight_only --weight_only_precision int4_gptq", "int4-group --calibrate"),
        ("trtllm --model_dir SRC --use_weight_only --weight_only_precision int4_awq", "int4-group --calibrate"),
        ("trtllm --output_dir o", "--model_dir"),
        ("opennmt --model_dir SRC --output m.pt --token secret", "--token"),
        ("opennmt --model_dir SRC --output m.pt --nshards 2", "--format safetensors"),
        ("yalm m.yalm SRC --dtype bf16", "bf16"),
    ],
)
def test_refusals(text, message):
    result = run("compat", *line(text, tiny()))
    assert result.code == 2 and message in result.err and "secret" not in result.err and not files(Path())


def test_yalm_never_falls_back_to_the_extended_profile():
    assert run("compat", "yalm", "m.yalm", tiny("qwen2").path).code == 2


def test_help_lists_the_flags():
    assert "--embedding_sharding_dim" in run("compat", "trtllm", "--help").out
