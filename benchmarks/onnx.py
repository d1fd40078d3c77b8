"""The ONNX export of the 1.17B model against `cp`, beside onnxruntime-genai's own builder."""

from __future__ import annotations

import importlib.util
import os
import sys

from .harness import Bench, is_installed, timed, warm

TARGET = "1.5x, 300 MB"


def run(bench: Bench) -> None:
    source = bench.model
    bench.export("onnx (fp32)", "onnx", source, target=TARGET)
    if bench.quick or not is_installed("onnxruntime-genai", importlib.util.find_spec("onnxruntime_genai")):
        return

    # One run, since the builder is slow and the gap is far wider than the noise.
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "--input", source, "--precision", "fp32"]
    builder += ["--execution_provider", "cpu", "--output", bench.out / "model", "--cache_dir", bench.out / "cache"]
    bench.clear()
    warm(source)
    builder += ["--extra_options", "hf_token=false"]
    # In the project's folder it would import our `quantization` for its own.
    built = timed(builder, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"}, cwd=bench.out)
    figures = {"seconds": built.seconds, "cpu_seconds": built.cpu_seconds, "megabytes": built.megabytes}
    bench.report("onnxruntime-genai's builder (fp32)", **figures)
