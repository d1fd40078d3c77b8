"""`weightcast build`, against a stand-in for trtllm-build that records how it was called."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import weightcast
from support.cli import run
from support.models import tiny
from weightcast.cli import build

SERVE = (
    "trtllm-serve engine --backend trt --tokenizer engine --max_batch_size 4 --extra_llm_api_options engine/serve.yaml"
)
STAND_IN = """
import json, os, pathlib, sys, time
words, mode = sys.argv[1:], os.environ.get("STAND_IN")
pathlib.Path(__file__).with_name("call").write_text(json.dumps({"words": words, "pid": os.getpid()}))
checkpoint, out = (pathlib.Path(words[words.index(flag) + 1]) for flag in ("--checkpoint_dir", "--output_dir"))
config = json.loads((checkpoint / "config.json").read_text())
pathlib.Path("model.cache").write_text("timings")
(out / "config.json").write_text(json.dumps({"pretrained_config": config}))
for rank in range(1 if mode == "lose a rank" else config["mapping"]["world_size"]):
    (out / f"rank{rank}.engine").write_text(str(os.getpid()))
print("building")
print("still building", file=sys.stderr)
time.sleep(60 if mode == "hang" else 0)
sys.exit(7 if mode == "fail" else 0)
"""


@pytest.fixture
def call(tmp_path, monkeypatch):
    """Work in a folder that holds `ckpt`, with the stand-in on the path. Gives its last call."""
    program = tmp_path / "bin" / "trtllm-build"
    program.parent.mkdir()
    program.write_text(f"#!{sys.executable} -S{STAND_IN}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent))
    weightcast.export(tiny("mistral-window", head_dim=32).path, tmp_path / "work" / "ckpt", "trtllm", tp=2)
    monkeypatch.chdir(tmp_path / "work")
    record = program.with_name("call")
    return lambda: json.loads(record.read_text()) if record.exists() else None


def flags(words):
    return dict(zip(words[::2], words[1::2], strict=True))


def tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_builds_and_publishes(call):
    result = run("build", "ckpt", "engine", "--max-batch-size=4", "--workers=2")
    assert result.code == 0 and SERVE in result.out
    for expected in ("building\nstill building\n", "max_batch_size 4, max_seq_len 128", "sliding window"):
        assert expected in result.err
    given = flags(call()["words"])
    assert (given["--max_seq_len"], given["--max_batch_size"], given["--workers"]) == ("128", "4", "2")
    assert sorted(os.listdir()) == ["ckpt", "engine"]
    assert {"config.json", "rank0.engine", "rank1.engine", "generation_config.json"} < set(os.listdir("engine"))
    assert Path("engine/tokenizer.json").read_bytes() == Path("ckpt/tokenizer.json").read_bytes()
    assert not Path("engine/model.cache").exists()
    assert json.loads(Path("engine/config.json").read_text())["model_type"] == "mistral"
    assert Path("engine/serve.yaml").read_text() == "kv_cache_config:\n  max_attention_window: [11]\n"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", "--max_batch_size 8"),
        ("--max-seq-len 20000", "--max_batch_size 8 --max_num_tokens 20000"),
        ("-- --max_batch=3 --max_num_tokens 9000", "--max_batch_size 3 --max_num_tokens 9000"),
    ],
)
def test_the_server_is_given_the_engines_limits(call, line, expected):
    weightcast.export(tiny().path, "long", "trtllm", overrides={"max_position_embeddings": 32768})
    (usage,) = run("build", "long", "engine", "--dry-run", "--json", *line.split()).json["usage"]
    assert usage == f"trtllm-serve engine --backend trt --tokenizer engine {expected}"


def test_a_head_size_without_a_kernel_is_refused(call):
    (warning,) = weightcast.export(tiny(head_dim=100).path, "odd", "trtllm").warnings
    assert warning.code == "trtllm-head-size"
    assert "heads of 100" in run("build", "odd", "engine", "--dry-run").err
    result = run("build", "odd", "engine")
    assert result.code == 2 and "heads of 100" in result.err and call() is None


def test_further_flags_pass_through_and_beat_the_defaults(call):
    assert run("build", "ckpt", "engine", "--", "--gemm_plugin", "disable", "--lora_dir", "adapter").code == 0
    words = call()["words"]
    assert words[-4:] == ["--gemm_plugin", "disable", "--lora_dir", os.path.abspath("adapter")]
    assert words.count("--gemm_plugin") == 1


def test_a_length_passed_through_leaves_no_limit_that_came_from_ours(call):
    words = shlex.split(run("build", "ckpt", "engine", "--dry-run", "--", "--max_seq_len=64").out)
    assert [word for word in words if word.endswith(("_len", "=64"))] == ["--max_seq_len=64"]


def test_a_dry_run_needs_no_builder_and_writes_nothing(call, monkeypatch):
    monkeypatch.setenv("PATH", "")
    before = tree()
    plain, as_json = (run("build", "ckpt", "my engine", "--dry-run", *more) for more in ([], ["--json"]))
    program, *words = shlex.split(plain.out)
    assert (program, flags(words)["--output_dir"]) == ("trtllm-build", os.path.abspath("my engine"))
    assert "MB per GPU at most, on 2 GPUs" in plain.err
    assert as_json.json["weight_bytes"] == [os.path.getsize(f"ckpt/rank{rank}.safetensors") for rank in range(2)]
    assert tree() == before


@pytest.mark.parametrize(("mode", "message"), [("fail", "exit status 7"), ("lose a rank", "wrote no rank1.engine")])
@pytest.mark.parametrize("earlier", [False, True])
def test_a_failure_changes_nothing(call, monkeypatch, mode, message, earlier):
    assert not earlier or run("build", "ckpt", "engine").code == 0
    before = tree()
    monkeypatch.setenv("STAND_IN", mode)
    result = run("build", "ckpt", "engine", "--force")
    assert result.code == 1 and message in result.err and tree() == before


def test_an_interruption_ends_the_builder(call, monkeypatch):
    def interrupt(line):
        if line == "building":
            raise KeyboardInterrupt

    monkeypatch.setenv("STAND_IN", "hang")
    monkeypatch.setattr(build, "say", interrupt)
    assert run("build", "ckpt", "engine").code == 130
    assert os.listdir() == ["ckpt"]
    with pytest.raises(ProcessLookupError):
        os.kill(call()["pid"], 0)


def test_force_replaces_an_engine_and_nothing_else(call):
    os.mkdir("engine")
    assert run("build", "ckpt", "engine").code == 0
    assert "Add --force" in run("build", "ckpt", "engine").err
    Path("engine/rank2.engine").touch()
    assert run("build", "ckpt", "engine", "--force").code == 0
    assert Path("engine/rank0.engine").read_text() == str(call()["pid"]) and not Path("engine/rank2.engine").exists()
    Path("engine/notes.txt").touch()
    assert "holds notes.txt" in run("build", "ckpt", "engine", "--force").err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ckpt ckpt --force", "lies in the checkpoint"),
        (". /nowhere", "export trtllm"),
        ("ckpt engine --max-seq-len 129", "128 positions"),
        ("ckpt engine -- --output_dir=other", "--output_dir is set by"),
        ("ckpt engine --workers 2 -- --workers 3", "both before and after"),
    ],
)
def test_refusals(call, line, message):
    result = run("build", *line.split())
    assert result.code == 2 and message in result.err and call() is None


def test_the_checkpoint_is_checked_first(call):
    config = Path("ckpt/config.json")
    config.write_text(config.read_text().replace("rotary_base", "rotary_bsae"))
    result = run("build", "ckpt", "engine")
    assert result.code == 2 and "rotary_bsae" in result.err and call() is None


@pytest.mark.skipif(shutil.which("trtllm-build") is not None, reason="the real builder is installed")
def test_without_the_builder(call, monkeypatch):
    monkeypatch.setenv("PATH", "")
    result = run("build", "ckpt", "engine")
    assert result.code == 2 and "release:1.2.1" in result.err and "[trtllm]" in result.err


def test_with_release_1_3(call, tmp_path, monkeypatch):
    (tmp_path / "tensorrt_llm-1.3.0.dist-info").mkdir()
    (tmp_path / "tensorrt_llm-1.3.0.dist-info" / "METADATA").write_text("Name: tensorrt_llm\nVersion: 1.3.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    result = run("build", "ckpt", "engine")
    assert result.code == 2 and "weightcast export hf ckpt ckpt-hf" in result.err and call() is None
