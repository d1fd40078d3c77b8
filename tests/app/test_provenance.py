"""--strict, --allow, --sha256, --label and --max-memory."""

import dataclasses
import hashlib
import inspect
import json
import os
import re
import zlib
from pathlib import Path

import pytest

import weightcast
from support.cli import run
from support.sources import files_of, plain_llama
from weightcast.app import registry, resources
from weightcast.app.recipe_file import shared_keys
from weightcast.cli import apply as apply_command
from weightcast.exporters.base import flag_of
from weightcast.jobs import container, memory, pieces, threads

MISNAMED = "export", "yalm", "source", "m.gguf"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 16 << 10)
    monkeypatch.setattr(pieces, "SPAN_UNIT", 4096)
    monkeypatch.setattr("weightcast.tensors.stored.ByteSource.block_bytes", 4096)
    monkeypatch.chdir(tmp_path)
    plain_llama(tmp_path / "source")


def manifest_of(name="out/weightcast.json"):
    return json.loads(Path(name).read_text())


def recipe(top="", export=""):
    Path("recipe.toml").write_text(f'source = "source"\n{top}\n[[export]]\ntarget = "hf"\nout = "out"\n{export}')
    return "recipe.toml"


def advice(result):
    return [word for code in re.findall(r"--allow ([a-z0-9-]+)", result.out + result.err) for word in ("--allow", code)]


def test_strict_refuses_a_warning_and_its_advice_works():
    for flags in (["--dry-run"], [], ["--allow", "another-code"]):
        refused = run(*MISNAMED, "--strict", *flags)
        assert refused.code == 2 and "--allow misleading-name" in refused.err and os.listdir() == ["source"]
    result = run(*MISNAMED, "--strict", *advice(refused), "--json")
    codes = dict(zip(result.json["warning_codes"], result.json["warnings"], strict=True))
    assert "named as a .gguf file" in codes["misleading-name"] and "[misleading-name]" in result.err
    assert manifest_of("m.gguf.weightcast.json")["warning_codes"] == list(codes)


def test_strict_counts_what_only_the_weights_show_also_of_an_export_that_is_up_to_date():
    from weightcast.common.coded import Coded

    model = dataclasses.replace(weightcast.load("source"), checks=(lambda: [Coded("planted", "Found late.")],))
    with pytest.raises(weightcast.InputError, match=r'allow=\["planted"\]'):
        weightcast.export(model, "out", "hf", strict=True)
    weightcast.export(model, "out", "hf")
    with pytest.raises(weightcast.InputError, match=r'allow=\["planted"\]'):
        weightcast.apply(recipe("strict = true"))
    assert weightcast.apply(recipe('strict = true\nallow = "planted"', 'allow = ["more"]'))[0].status == "skipped"


def test_strict_fails_a_step_that_was_not_checked():
    for name in Path("source").glob("*token*"):
        name.unlink()
    allowed = [word for code in weightcast.export("source", "plain", "hf").warning_codes for word in ("--allow", code)]
    command = "export", "hf", "source", "out", "--verify", "--strict", *allowed
    failed = run(*command)
    assert failed.code == 3 and advice(failed) == ["--allow", "unchecked-tokens"] and not os.path.exists("out")
    assert run(*command, *advice(failed)).code == 0


def test_strict_verify_needs_the_source_unless_only_checksums_are_asked_for():
    weightcast.export("source", "out", "hf", verify=True, strict=True)
    assert run("verify", "out", "--strict").code == 0
    os.rename("source", "moved")
    failed = run("verify", "out", "--strict", "--json")
    assert failed.code == 3 and failed.json["steps"]["values"]["status"] == "failed"
    assert run("verify", "out").code == run("verify", "out", "--strict", *advice(failed)).code == 0
    assert run("verify", "out", "--strict", "--checksums-only").code == 0


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize(("target", "name", "options"), [("trtllm", "", {"tp": 2}), ("opennmt", "m.pt", {})])
def test_sha256_is_that_of_each_file(target, name, options, resumed):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    arguments = {"source": "source", "out": f"out/{name}", "target": target, "sha256": True, "threads": 5, **options}
    if resumed:
        with pytest.raises(KeyboardInterrupt):
            weightcast.export(**arguments, progress=interrupt)
    report = weightcast.export(**arguments)
    files = files_of("out")
    assert all(file.sha256 == hashlib.sha256(files[file.name]).hexdigest() for file in report.files)
    assert "SHA-256" in weightcast.verify(f"out/{name}", checksums_only=True).steps["checksums"].summary


def test_a_refusal_midway_frees_the_threads_that_wait_to_hash():
    weights = Path("source/model.safetensors")
    data = bytearray(weights.read_bytes())
    data[50_000:50_004] = b"\xff\x7f\xff\x7f"
    weights.write_bytes(data)
    assert run("export", "hf", "source", "out", "--sha256", "--threads", 8).code == 2


def test_verify_sees_a_change_that_keeps_the_crc():
    weightcast.export("source", "out", "hf", sha256=True)
    weights = Path("out/model.safetensors")
    data = weights.read_bytes()
    polynomial = 0x1DB710641.to_bytes(5, "little")
    changed = data[:-5] + bytes(a ^ b for a, b in zip(data[-5:], polynomial, strict=True))
    assert zlib.crc32(changed) == zlib.crc32(data)
    weights.write_bytes(changed)
    result = run("verify", "out", "--checksums-only")
    assert result.code == 3 and "SHA-256" in result.err


def test_labels_are_recorded_as_given():
    result = run("export", "hf", "source", "out", "--label", "run=007", "--label", "note=a=b, ü", "--json")
    assert manifest_of()["labels"] == result.json["labels"] == {"run": "007", "note": "a=b, ü"}
    assert "KEY=VALUE" in run("export", "hf", "source", "other", "--label", "run").err


def test_a_new_label_or_sha256_outdates_an_export():
    steps = [("", ""), ("sha256 = true", ""), ("", ""), ('label = { team = "a" }', "label = { build = 7 }")]
    statuses = [weightcast.apply(recipe(*step))[0].status for step in steps]
    assert statuses == ["written", "written", "skipped", "written"]
    assert manifest_of()["labels"] == {"team": "a", "build": "7"}
    assert "label" in run("apply", recipe("label = { a.b = 1 }")).err


def test_recipes_take_every_option_of_export():
    of_the_run = {parameter.name for parameter in apply_command.command.params} | {"skip_unchanged", "progress"}
    keywords = set(inspect.signature(weightcast.export).parameters) - {"source", "out", "target", "options"}
    keys = shared_keys(Path())
    assert not keywords - of_the_run - {key.argument for key in keys.values()}
    for target in registry.TARGETS:
        options = {flag_of(field) for field in dataclasses.fields(registry.exporter(target).options)}
        flags = re.findall(r"^  (?:-\w, )?--([a-z0-9-]+)", run("export", target, "--help").out, re.MULTILINE)
        assert not {flag.replace("-", "_") for flag in flags} - options - set(keys) - of_the_run - {"json", "help"}


@pytest.mark.parametrize("bound", ["flag", "container"])
def test_threads_are_as_many_as_fit(bound, monkeypatch, tmp_path):
    for module in (memory, resources):
        monkeypatch.setattr(module, "held", lambda network: 100 << 20)
    monkeypatch.setattr(container, "CGROUP", tmp_path)
    if bound == "container":
        Path("memory.max").write_text(str(120 << 20))
    counts, pool = [], threads.worker_pool
    monkeypatch.setattr(threads, "worker_pool", lambda count: counts.append(count) or pool(count))
    weightcast.export("source", "out", "hf", threads=64, max_memory="120MiB" if bound == "flag" else None)
    assert counts == [3]


def test_too_little_memory_is_refused_with_the_least_that_would_do():
    refused = run("export", "hf", "source", "out", "--max-memory", "10MB", "--dry-run")
    assert refused.code == 2
    least = re.search(r"Give it (\d+MB)", refused.err)[1]
    assert run("export", "hf", "source", "out", "--max-memory", least, "--threads", 64).code == 0
    assert "must be a size" in run("apply", recipe(), "--max-memory", "lots").err


def test_the_peak_of_planning_counts_but_an_earlier_one_does_not(monkeypatch):
    for module in (memory, resources):
        monkeypatch.setattr(module, "held", lambda network: 100 << 20)
    monkeypatch.setattr(resources, "peak_resident", iter([150_000_000, 300_000_000]).__next__)
    with pytest.raises(weightcast.InputError, match="Give it 310MB"):
        weightcast.export("source", "out", "hf", max_memory="200MB")
    monkeypatch.setattr(resources, "peak_resident", lambda: 900_000_000)
    assert weightcast.export("source", "out", "hf", max_memory="200MB").status == "written"
