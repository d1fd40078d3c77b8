"""Odd outputs, repeated flags, broken streams and signals each get one clear message, or simply work."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import click
import numpy as np
import pytest

import weightcast
from support.bytes import stored
from support.cli import run
from support.sources import plain_llama
from weightcast.cli import cli
from weightcast.jobs import pieces
from weightcast.jobs.threads import on_threads
from weightcast.quantization.algorithms.nearest import nearest
from weightcast.quantization.schemes import FP8_ROWS
from weightcast.runtime_formats.plan import OutputFile
from weightcast.storage import disk
from weightcast.storage.local import LocalFile
from weightcast.storage.ranged import Attempts

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's devices and file names")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain_llama(tmp_path / "source")


def shell(line, **environment):
    command = ["bash", "-c", f'weightcast() {{ "$0" -m weightcast "$@"; }}; {line}', sys.executable]
    return subprocess.run(command, capture_output=True, env=os.environ | environment)


def single_valued(command, path=()):
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from single_valued(command.get_command(context, name), (*path, name))
    for option in command.params:
        if isinstance(option, click.Option) and not (option.is_flag or option.multiple):
            yield path, option.opts[0]


def test_no_repeated_flag_loses_a_value():
    flags = list(single_valued(cli))
    assert len(flags) > 50
    for path, flag in flags:
        result = run(*path, flag, "1", "source", f"{flag}=2")
        assert result.code == 2 and f"{flag} takes one value, but is given 1 and 2" in result.err
    for flag in ("--set", "--label"):
        assert "a takes one value" in run("export", "hf", "source", "out", flag, "a=1", flag, "a=2").err
    assert run("export", "trtllm", "source", "out", "--tp", 2, "--tp", 2).code == 0
    assert "The last counts" in run("compat", "yalm", "m.yalm", "source", "--dtype", "fp32", "--dtype", "fp16").err


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
@pytest.mark.parametrize(
    ("target", "out", "message"),
    [
        ("trtllm", "loop/out", "Cannot write"),
        ("trtllm", "loop", "is a file"),
        ("yalm", "loop/m.yalm", "Cannot write"),
        ("trtllm", "source/config.json/out", "Cannot write"),
        ("yalm", "x" * 250 + ".yalm", "Cannot write"),
        ("yalm", "newdir/", "is a folder"),
        ("opennmt", "newdir/.", "is a folder"),
        ("hf", "", "is no path"),
    ],
    ids=lambda value: value[:24],
)
def test_an_output_that_cannot_be(target, out, message, flags):
    os.symlink("loop", "loop")
    result = run("export", target, "source", out, *flags)
    assert result.code == 2 and message in result.err and sorted(os.listdir()) == ["loop", "source"]


def test_a_dry_run_refuses_an_output_that_may_not_be_written(monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # Root may write anywhere.
    result = run("export", "trtllm", "source", "a/b", "--dry-run")
    assert result.code == 2 and "may write to" in result.err


@pytest.mark.parametrize(("target", "out"), [("yalm", "x.gguf"), ("onnx", "x.onnx"), ("opennmt", "x.safetensors")])
def test_a_name_of_another_format_is_remarked(target, out):
    assert "misleading-name" in weightcast.export("source", out, target, dry_run=True).warning_codes


def test_what_is_printed_can_be_used():
    assert "run ./-x.yalm" in run("export", "yalm", "source", "./-x.yalm").out
    assert "kB, int8) in" in run("export", "yalm", "source", "q.yalm", "--quant", "int8").out
    assert "kB, int8-wo) in" in run("export", "trtllm", "source", "q", "--quant", "int8-wo").out


@linux
@pytest.mark.parametrize(
    "line",
    [
        "weightcast inspect source --json > /dev/full",
        "weightcast inspect absent --json > /dev/full",
        "weightcast --help > /dev/full",
        "exec 3> >(true); wait $!; weightcast inspect source --json >&3",
        "weightcast run source --chat <&-",
    ],
)
def test_a_broken_stream_is_one_message(line):
    result = shell(line)
    assert result.returncode in (1, 2) and result.stderr.startswith(b"error: ") and result.stderr.count(b"\n") == 1


@linux
def test_an_export_needs_nobody_to_listen():
    assert shell("weightcast export trtllm source out <&- >&- 2> /dev/full").returncode == 0
    assert weightcast.verify("out", checksums_only=True).ok


@linux
def test_run_reads_and_writes_text_in_any_locale():
    Path("prompt").write_text("Grüße, 世界", encoding="utf-16")
    weightcast.export("source", "m.yalm", "yalm")
    line = "weightcast run m.yalm --temperature 50 --seed 0 --max-tokens 60"
    result = shell(f"{line} < prompt", PYTHONIOENCODING="cp1252")
    said = run(*line.split()[1:], "--prompt", "Grüße, 世界").out
    assert result.stdout == said.encode("cp1252", "backslashreplace") and b"\\u" in result.stdout


@pytest.mark.parametrize("data", [b"caf\xe9", "fox".encode("utf-16")[:-1]], ids=["latin-1", "cut utf-16"])
def test_run_refuses_bytes_that_are_no_text(data, monkeypatch):
    Path("text").write_bytes(data)
    for flags in ([], ["--chat"], ["--perplexity", "text"]):
        with open("text") as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            result = run("run", "source", *flags)
        assert result.code == 2 and "is not UTF-8 text" in result.err


@linux
@pytest.mark.parametrize(("target", "name"), [("onnx", ""), ("yalm", "/m.yalm"), ("opennmt", "/m.pt"), ("hf", "")])
def test_a_path_that_is_not_utf8(target, name):
    odd = os.fsdecode(b"caf\xe9")
    os.rename("source", f"{odd}-source")
    assert run("export", target, f"{odd}-source", f"{odd}{name}", "--verify").code == 0
    assert run("verify", f"{odd}{name}", "--json").json["steps"]["logits"]["figures"]


def test_a_piece_is_bounded_by_what_it_reads(monkeypatch):
    monkeypatch.setattr(pieces, "MOST_READ_BYTES", 1 << 20)
    matrix = stored(np.random.default_rng(0).standard_normal((8192, 256)).astype("f4"))
    scales = nearest(matrix, FP8_ROWS).scales
    written, expected = bytearray(scales.nbytes + 4), b"head" + scales.numpy().tobytes()

    class Memory:
        def write(self, name, offset, data):
            written[offset : offset + len(data)] = data

    for piece in pieces.cut([OutputFile("scales", [b"head", scales])]):
        matrix.source.reads.clear()
        piece.write(Memory())
        assert sum(matrix.source.reads) <= 1 << 20
    assert written == expected


@pytest.mark.parametrize("work", ["reading", "waiting"])
def test_a_running_piece_ends_with_its_job(work):
    """Left alone, each would take an hour."""
    file, started = LocalFile(Path("source/config.json")), threading.Event()

    class Task:
        size, files = 1, ()

        def __init__(self, endless):
            self.endless = endless

        def write(self, sink):
            deadline = time.monotonic() + 3600
            while self.endless and time.monotonic() < deadline:
                started.set()
                file.read(0, 1) if work == "reading" else Attempts().retry(asked_wait=300)
            return started.wait()

    finished = on_threads(2)({0: Task(True), 1: Task(False)}, None)
    assert next(finished) == (1, True)
    finished.close()
    assert not any(thread.name.startswith("weightcast_") for thread in threading.enumerate())


@linux
def test_macos_is_asked_to_empty_the_drives_cache(monkeypatch):
    import fcntl

    calls = []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda *arguments: calls.append(arguments))
    disk.sync(7)
    assert calls == [(7, 51)]
