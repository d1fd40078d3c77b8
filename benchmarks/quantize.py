"""Quantised exports of the 1.17B model against `cp`."""

from __future__ import annotations

from .harness import Bench
from .models import llama

EXPORTS = ("trtllm --quant fp8", "trtllm --quant int4-group --tp 2", "hf --quant fp8")


def run(bench: Bench) -> None:
    source = llama(bench.folder)
    commands = {name: bench.command(name.split()[0], source, *name.split()[1:]) for name in EXPORTS}
    bench.against_cp(source, commands, target="2x, 256 MB")
