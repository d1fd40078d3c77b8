"""GGUF out and in on the 1.17B model, against `cp` and beside llama.cpp's converter."""

from __future__ import annotations

import subprocess
from pathlib import Path

from .export import llama_cpp_converter
from .harness import WEIGHTCAST, Bench, is_installed

LLAMA_QUANTIZE = Path(__file__).parents[1] / ".tools" / "llama.cpp" / "bin" / "llama-quantize"


def run(bench: Bench) -> None:
    source = bench.model
    flags = {"fp16": ("--dtype", "fp16"), "q8_0": ("--quant", "q8_0"), "q4_0": ("--quant", "q4_0")}
    commands = {f"gguf {name}": bench.command("gguf", source, *words) for name, words in flags.items()}
    if not bench.quick:
        commands |= llama_cpp_converter(source, bench.out)
    bench.against_cp(source, commands, target="1.1x in fp16, 1.3x in q8_0, 256 MB")

    if is_installed("llama-quantize, which makes the source of the last row,", LLAMA_QUANTIZE.exists()):
        quantized = bench.cached("llama-1.17b-Q4_K_M", lambda path: _quantize(source, path))
        bench.export("hf from Q4_K_M", "hf", quantized, target="2x, 256 MB")


def _quantize(source: Path, folder: Path) -> None:
    plain = folder / "plain.gguf"
    subprocess.run([WEIGHTCAST, "export", "gguf", source, plain, "--quiet"], check=True, capture_output=True)
    subprocess.run([LLAMA_QUANTIZE, plain, folder / "model.gguf", "Q4_K_M"], check=True, capture_output=True)
    for file in folder.glob("plain.gguf*"):
        file.unlink()
