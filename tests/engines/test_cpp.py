"""The C++ tests and the standalone program, built by CMake with warnings as errors and under ASan and UBSan."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import weightcast
from support.cli import run
from support.cpp import SOURCES, call, checked_build, succeed
from support.models import CORPUS
from support.parts import LATER_CONFIGS
from support.synthetic import CONFIGS, random_model


@pytest.fixture(scope="module")
def build():
    return checked_build()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    options = {"plain": {"dtype": "fp8"}, "parallel": {"quant": "int8"}, "post": {"dtype": "fp16"}}
    options |= {"attention": {"dtype": "bf16"}, "hybrid": {"dtype": "fp32"}, "recurrent": {"quant": "int4"}}
    for name, config in (CONFIGS | LATER_CONFIGS).items():
        weightcast.export(random_model(config), folder / f"{name}.yalm", "yalm", **options[name])
    return [folder / f"{name}.yalm" for name in options]


def test_the_sources_are_formatted():
    files = [*SOURCES.rglob("*.cpp"), *SOURCES.rglob("*.h")]
    succeed(Path(sys.executable).with_name("clang-format"), "--dry-run", "--Werror", *files)


def test_the_cpp_tests_pass(build, models):
    assert re.fullmatch(r"[1-9]\d+ tests, 6 models, 0 failures\n", succeed(build / "engine-tests", *models))


def test_another_project_finds_the_installed_library(build, models, tmp_path):
    succeed("cmake", "--install", build, "--prefix", tmp_path / "installed")
    assert sorted(path.name for path in (tmp_path / "installed").rglob("*.h")) == ["engine.h", "sampler.h"]
    project = Path(__file__).with_name("consumer")
    succeed("cmake", "-S", project, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={tmp_path / 'installed'}")
    succeed("cmake", "--build", tmp_path / "build")
    expected = run("run", models[-1], "--prompt", "the fox", "--max-tokens", 1, "--json").json["ids"]
    assert [int(succeed(tmp_path / "build/consumer", models[-1], "the fox"))] == expected


def test_the_program_takes_upstreams_flags_and_agrees_with_run(build, models, tmp_path):
    program, model, text = build / "weightcast-engine", models[1], tmp_path / "text"
    text.write_text(CORPUS)
    expected = run("run", model, "--prompt", CORPUS, "--max-tokens", 8, "--json").json
    done = subprocess.run(
        [program, model, "-d", "cpu", "-m", "completion", "-f", text, "-n", "8", "-t", "0", "-T", "150"],
        capture_output=True,
        check=True,
    )
    assert done.stdout.decode(errors="replace") == expected["text"] + "\n" and b"tokens/s" in done.stderr
    assert succeed(program, model, "-m", "tokenize", "-i", CORPUS).split() == list(map(str, expected["prompt_ids"]))
    perplexity = float(succeed(program, model, "-m", "perplexity", "-i", CORPUS).split()[-1])
    assert perplexity == pytest.approx(run("run", model, "--perplexity", text, "--json").json["perplexity"], rel=1e-4)


def test_the_program_samples_by_its_seed_and_stops_at_the_context(build, models):
    first, again, other = (
        call(build / "weightcast-engine", models[0], "-i", "a", "-n", -1, "-T", 9, "-p", 0.9, "-s", seed)
        for seed in (1, 1, 2)
    )
    assert first.stdout == again.stdout != other.stdout
    assert first.returncode == 0 and "context of 9 tokens is full" in first.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-i", CORPUS, "-T", 5], "the context holds 5"),
        (["-i", "a", "-d", "cuda"], "cpu only"),
        (["-i", "a", "-m", "passkey"], "-m takes"),
        (["-i", "a", "-n", "many"], "-n takes a number"),
        (["-f", "missing.txt"], "cannot be read"),
        (["-i", ""], "empty"),
        (["-i"], "needs a value"),
        ([], "-i TEXT"),
    ],
)
def test_the_program_refuses_with_one_line(build, models, flags, message):
    done = call(build / "weightcast-engine", models[0], *flags)
    assert (done.returncode, done.stdout) == (2, "") and re.fullmatch(f"error: .*{message}.*\n", done.stderr)
