"""Quantised exports of the 1.17B model against `cp`: rounding, and keeping what is already rounded."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from .harness import WEIGHTCAST, Bench, timed

PROSE = Path("/usr/share/common-licenses/GPL-3")
"""English that Debian and Ubuntu always have."""
BY_ROWS = ("trtllm --quant fp8", "trtllm --quant int4-group --rounding nearest --tp 2", "hf --quant fp8")


def calibration_flags(tokens: int) -> list[object]:
    return ["--calibrate", PROSE, "--calibrate-tokens", tokens]


def run(bench: Bench) -> None:
    source = bench.model
    commands = {name: bench.command(name.split()[0], source, *name.split()[1:]) for name in BY_ROWS}
    bench.against_cp(source, commands, target="2x, 256 MB")
    shared_scales(bench)


def shared_scales(bench: Bench) -> None:
    source, quantised = bench.model, bench.folder / f"nvfp4-{os.getpid()}"
    os.environ["XDG_CACHE_HOME"] = str(bench.folder / "cache")
    nvfp4 = ["--quant", "nvfp4", "--rounding", "nearest", *calibration_flags(16)]
    try:
        # This also calibrates, so that the timed exports find the ranges in the cache and only round.
        timed([WEIGHTCAST, "export", "hf", source, quantised, *nvfp4])
        rounding = {
            "hf --quant fp8-block": bench.command("hf", source, "--quant", "fp8-block"),
            "hf --quant nvfp4 --rounding nearest, calibrated before": bench.command("hf", source, *nvfp4),
        }
        bench.against_cp(source, rounding, target="1.5x, 256 MB")
        keeping = {
            "NVFP4 to hf --quant keep": bench.command("hf", quantised, "--quant", "keep"),
            "NVFP4 to trtllm --quant keep --tp 2": bench.command("trtllm", quantised, "--quant", "keep", "--tp", 2),
        }
        bench.against_cp(quantised, keeping, target="1.1x")
    finally:
        shutil.rmtree(quantised, ignore_errors=True)
