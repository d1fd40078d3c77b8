"""Calibrating the 1.17B model, against transformers' forward pass and ModelOpt on the same tokens and cores."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import weightcast
from weightcast.calibration.sample import read_sample
from weightcast.engines.user_text import UserText

from .harness import Bench, Run, is_installed, summary, timed, warm
from .quantize import PROSE, calibration_flags

TOKENS = int(os.environ.get("WEIGHTCAST_BENCH_CALIBRATION_TOKENS", "512"))
"""Few, so that both sides take about a minute on two cores. A real calibration has many more."""
MODELOPT_PYTHON = Path(__file__).parents[1] / ".venv-modelopt" / "bin" / "python"
_MODELOPT = """
import json, sys, torch
from modelopt.torch import export, quantization
from transformers import AutoModelForCausalLM

source, out, sequences = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)  # Most CPUs multiply bf16 far more slowly.
with torch.no_grad():
    run = lambda model: [model.model(torch.tensor([ids]), use_cache=False) for ids in json.loads(sequences)]
    quantization.quantize(model, quantization.FP8_DEFAULT_CFG, run)
    export.export_hf_checkpoint(model, export_dir=out)
"""
_TRANSFORMERS = """
import json, sys, time, torch
from transformers import AutoModel

model = AutoModel.from_pretrained(sys.argv[1], dtype=torch.float32)
with torch.inference_mode():
    model(torch.tensor([[1, 2]]))
    started = time.perf_counter()
    for ids in json.loads(sys.argv[2]):
        model(torch.tensor([ids]), use_cache=False)
print(time.perf_counter() - started)
"""


def run(bench: Bench) -> None:
    source = bench.model
    with_one_sequence(bench, source)
    if is_installed("transformers", importlib.util.find_spec("transformers")):
        for tokens in (512,) if bench.quick else (512, 2048):  # One sequence too must keep all cores busy.
            speed(bench, source, tokens)
    if not bench.quick and is_installed("ModelOpt", MODELOPT_PYTHON.exists()):
        against_modelopt(bench, source)


def with_one_sequence(bench: Bench, source: Path) -> None:
    """Threads that have no sequence of their own must not cost CPU time."""

    def cost(*flags: object) -> Run:
        bench.clear()
        warm(source)
        command = bench.command("hf", source, "--quant", "fp8-static", *calibration_flags(512), *flags)
        return timed(command, env=os.environ | {"XDG_CACHE_HOME": str(bench.out / "cache")})

    one, every = cost("--threads", 1), cost()
    ratios = {"times_cpu": every.cpu_seconds / one.cpu_seconds, "times_seconds": every.seconds / one.seconds}
    bench.report("one sequence, against --threads 1", "1x the CPU", **ratios, cpu_seconds=every.cpu_seconds)


def speed(bench: Bench, source: Path, tokens: int) -> None:
    """Ours includes reading the weights and saving each layer's state. Theirs is the bare pass, with all in memory."""
    sequences = read_sample(UserText(str(PROSE), "--calibrate"), weightcast.load(source), tokens).sequences
    ours, theirs = [], []
    for _ in range(bench.runs):
        bench.clear()
        warm(source)
        os.environ["XDG_CACHE_HOME"] = str(bench.out / "cache")
        clock, options = _Clock(), {"quant": "fp8-static", "calibrate": PROSE, "calibrate_tokens": tokens}
        with suppress(_Calibrated):
            weightcast.export(source, bench.out / "model", "hf", progress=clock, **options)
        ours.append(tokens / clock.seconds)
        command = [sys.executable, "-c", _TRANSFORMERS, source, json.dumps(sequences)]
        theirs.append(tokens / float(subprocess.run(command, capture_output=True, check=True).stdout))
    figures = {"tokens_a_second": median(ours), "transformers": median(theirs)}
    bench.report(f"calibration, {tokens} tokens", "1.5x", times_transformers=median(ours) / median(theirs), **figures)


class _Calibrated(Exception):
    """Ends an export before it writes."""


class _Clock:
    """An export's `progress`, which times its calibration."""

    def calibrating(self, done: int, total: int) -> None:
        if not done:
            self.started = time.perf_counter()
        if done == total:
            self.seconds = time.perf_counter() - self.started
            raise _Calibrated


def against_modelopt(bench: Bench, source: Path) -> None:
    sequences = read_sample(UserText(str(PROSE), "--calibrate"), weightcast.load(source), TOKENS).sequences
    commands = {
        "weightcast": bench.command("hf", source, "--quant", "fp8-static", *calibration_flags(TOKENS)),
        "ModelOpt": [MODELOPT_PYTHON, "-I", "-c", _MODELOPT, source, bench.out / "model", json.dumps(sequences)],
    }
    runs: dict[str, list] = {name: [] for name in commands}
    for _ in range(bench.runs):
        for name, command in commands.items():
            bench.clear()
            warm(source)
            runs[name].append(timed(command, env=os.environ | {"XDG_CACHE_HOME": str(bench.out / "cache")}))
    bench.clear()
    ours, theirs = map(summary, runs.values())
    for name, result in zip(commands, (ours, theirs), strict=True):
        figures = {"seconds": result.seconds, "cpu_seconds": result.cpu_seconds, "megabytes": result.megabytes}
        bench.report(f"{name}, {TOKENS} tokens", **figures)
    ratios = {"time": ours.seconds / theirs.seconds, "memory": ours.megabytes / theirs.megabytes}
    bench.report("weightcast / ModelOpt", "time 1, memory 0.25", **ratios)
