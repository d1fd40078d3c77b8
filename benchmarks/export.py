"""Each target and two other converters against `cp` on the 1.17B model, cast to fp16; and the time to start."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from .harness import WEIGHTCAST, Bench, Command, is_installed

TARGET = "1.3x, 256 MB"
EXPORTS = {
    "trtllm": ("trtllm",),
    "trtllm --tp 4": ("trtllm", "--tp", 4),
    "opennmt": ("opennmt",),
    "opennmt --shards 3": ("opennmt", "--format", "safetensors", "--shards", 3),
    "yalm": ("yalm",),
    "gguf": ("gguf",),
    "onnx": ("onnx",),
    "hf": ("hf",),
}
RIVALS = ("CTranslate2's converter", "llama.cpp's converter")


def run(bench: Bench) -> None:
    source = bench.model
    ours = {name: bench.command(kind, source, "--dtype", "fp16", *flags) for name, (kind, *flags) in EXPORTS.items()}
    rivals = {} if bench.quick else _other_converters(source, bench.out)
    bench.against_cp(source, ours | rivals, target=TARGET)
    for name in ("hf", "trtllm", "yalm", "gguf", "opennmt", "onnx"):
        seconds = statistics.median(_until_staged(bench, ours[name]) for _ in range(bench.runs))
        bench.report(f"{name}, before the first byte", "0.2 s", seconds=seconds)
    bench.seconds("--help", "0.2 s", [WEIGHTCAST, "--help"])
    bench.seconds("inspect", "1 s", [WEIGHTCAST, "inspect", source])


def _until_staged(bench: Bench, command: Command) -> float:
    """The seconds until the export makes its staging folder, which it does once it is planned."""
    bench.clear()
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as export:
        while not os.listdir(bench.out):
            if export.poll() is not None:
                raise RuntimeError(f"{command} failed")
            time.sleep(0.002)
        seconds = time.perf_counter() - started
        export.kill()
    return seconds


def _other_converters(source: Path, out: Path) -> dict[str, Command]:
    ctranslate2 = Path(sys.executable).with_name("ct2-transformers-converter")
    flags = ["--model", source, "--output_dir", out / "model", "--quantization", "float16", "--low_cpu_mem_usage"]
    commands = {RIVALS[0]: [ctranslate2, *flags]} if is_installed(RIVALS[0], ctranslate2.exists()) else {}
    return commands | llama_cpp_converter(source, out)


def llama_cpp_converter(source: Path, out: Path) -> dict[str, Command]:
    if not (script := os.environ.get("CONVERT_HF_TO_GGUF")):  # No package installs it.
        print(f"{RIVALS[1]} is left out: set CONVERT_HF_TO_GGUF to the path of its convert_hf_to_gguf.py.")
        return {}
    return {RIVALS[1]: [sys.executable, script, source, "--outfile", out / "model.gguf", "--outtype", "f16"]}
