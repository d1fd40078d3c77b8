"""Calibrating the 1.17B model to FP8, against NVIDIA's ModelOpt on the same tokens and cores."""

from __future__ import annotations

import json
import os
from pathlib import Path

import weightcast
from weightcast.calibration.sample import read_sample
from weightcast.engines.user_text import UserText

from .harness import Bench, summary, timed, warm
from .models import llama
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


def run(bench: Bench) -> None:
    source = llama(bench.folder)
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
