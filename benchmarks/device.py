"""GPTQ with `--device cuda`, against the same machine's processor."""

from __future__ import annotations

import os

import torch

from .harness import Bench, timed, warm
from .models import llama


def run(bench: Bench) -> None:
    if not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
        return
    layers = bench.layers(8)
    source = llama(bench.folder, f"llama-{layers}-layers", num_hidden_layers=layers)
    seconds = {}
    for device in ("cuda", "cpu"):
        bench.clear()
        warm(source)
        command = bench.command("hf", source, "--quant", "int4-group", "--calibrate", "builtin", "--device", device)
        done = timed(command, env=os.environ | {"XDG_CACHE_HOME": str(bench.out / "cache")})
        seconds[device] = done.seconds
        bench.report(f"int4-group by GPTQ on {device}", seconds=done.seconds, megabytes=done.megabytes)
    bench.report("cuda / cpu", time=seconds["cuda"] / seconds["cpu"])
