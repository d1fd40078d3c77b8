"""The memory of every target on 64 threads: under --max-memory, and with no bound."""

from __future__ import annotations

from .harness import Bench, timed

MAX_MEGABYTES = 200
EXPORTS = {
    "hf": ("--dtype", "fp16"),
    "trtllm": ("--tp", 4, "--dtype", "fp16"),
    "yalm": ("--quant", "int8"),
    "gguf": ("--quant", "q4_0"),
    "opennmt": ("--dtype", "fp16"),
    "onnx": ("--dtype", "fp16"),
}


def run(bench: Bench) -> None:
    commands = {target: bench.command(target, bench.model, *flags) for target, flags in EXPORTS.items()}
    commands["by name"] = bench.command("hf", bench.model_by_name, *EXPORTS["hf"])
    bounds = {"megabytes": ("--max-memory", f"{MAX_MEGABYTES}MB"), "unbounded": ()}
    for name, command in commands.items():
        peaks = {}
        for figure, flags in bounds.items():
            bench.clear()
            peaks[figure] = timed([*command, "--threads", 64, *flags]).megabytes
        bench.report(f"{name} --threads 64 --max-memory", f"{MAX_MEGABYTES} MB", **peaks)
