"""Quantised exports of the 1.17B model against `cp`, and exports of its FP8 form."""

from __future__ import annotations

import subprocess
from pathlib import Path

from .harness import WEIGHTCAST, Bench
from .models import cached, llama

TARGET = "2x, 256 MB"
EXPORTS = {
    "trtllm --quant fp8": ("trtllm", "--quant", "fp8"),
    "trtllm --quant int4-group --tp 2": ("trtllm", "--quant", "int4-group", "--tp", 2),
    "hf --quant fp8": ("hf", "--quant", "fp8"),
}


def run(bench: Bench) -> None:
    source = llama(bench.folder)
    for name, (kind, *flags) in EXPORTS.items():
        bench.export(name, kind, source, *flags, target=TARGET)

    def quantize(path: Path) -> None:
        subprocess.run([WEIGHTCAST, "export", "hf", source, path, "--quant", "fp8", "--quiet"], check=True)

    bench.export("trtllm, from an FP8 source", "trtllm", cached(bench.folder / "llama-1.17b-fp8", quantize))
