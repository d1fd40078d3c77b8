"""What the benchmarks of the C++ engine share: the same weights for it and for llama.cpp, and one way to time both.

The peer is llama.cpp compiled for this machine. Name its llama-bench in WEIGHTCAST_BENCH_LLAMA_BENCH:
docs/reference/engine.md says how it is built. A packaged build is never used, as it is slower and would flatter
the engine.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
from pathlib import Path

import weightcast
from weightcast.calibration.sample import HELD_OUT
from weightcast.jobs.container import usable_cores

from .harness import WEIGHTCAST, Bench, is_installed

STEPS = 32
THREADS = usable_cores()
LLAMA_BENCH = os.environ.get("WEIGHTCAST_BENCH_LLAMA_BENCH")
_OPTIONS = {
    16: {"yalm": {"dtype": "fp16"}, "gguf": {"dtype": "fp16"}},
    8: {"yalm": {"quant": "int8"}, "gguf": {"quant": "q8_0"}},
    4: {"yalm": {"quant": "int4", "rounding": "nearest"}, "gguf": {"quant": "q4_0", "rounding": "nearest"}},
}
_GOALS = {"prompt": "2x llama.cpp", "decoding": "1.15x llama.cpp"}


def compare(bench: Bench, source: Path | str, bits: int, tokens: int = 128) -> None:
    """Report a prompt of `tokens`, and decoding after it. Each run is a new process, and the two sides take turns."""
    bench.clear()
    for target, options in _OPTIONS[bits].items():
        weightcast.export(source, bench.output(target), target, overrides={"max_position_embeddings": 8192}, **options)
    tokenizer = weightcast.load(source).require_tokenizer("A prompt")
    prompt = tokenizer.decode(tokenizer.encode(2 * HELD_OUT.read_text(encoding="utf-8"))[:tokens])
    has_peer = is_installed("A native llama-bench", LLAMA_BENCH)
    ours, theirs = [], []
    for _ in range(bench.runs):
        ours.append(_our_rates(bench.output("yalm"), prompt))
        if has_peer:
            gguf = bench.output("gguf")
            theirs.append({"prompt": _peer_rate(gguf, "-p", tokens, "-n", 0), "decoding": peer_decoding(gguf, tokens)})
    for phase, goal in _GOALS.items():
        figures = {"tokens_per_second": statistics.median(run[phase] for run in ours)}
        if has_peer:
            figures["llama_cpp"] = statistics.median(run[phase] for run in theirs)
            figures["times_llama_cpp"] = figures["tokens_per_second"] / figures["llama_cpp"]
        bench.report(f"{Path(source).name}, {bits} bits, {tokens} tokens, {phase}", goal, **figures)


def _our_rates(file: Path, prompt: str) -> dict[str, float]:
    command = [WEIGHTCAST, "run", file, "--prompt", prompt, "--max-tokens", str(STEPS + 1), "--json"]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return {"prompt": result["prompt_tokens_per_second"], "decoding": result["tokens_per_second"]}


def peer_decoding(file: Path, depth: int = 0) -> float:
    """Tokens a second, after `depth` others."""
    return _peer_rate(file, "-p", 0, "-n", STEPS, "-d", depth)


def _peer_rate(file: Path, *test: object) -> float:
    """llama-bench warms up first, and does not sample."""
    command = [LLAMA_BENCH, "-m", file, "-t", THREADS, "-r", 1, "-o", "json", *test]
    (result,) = json.loads(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout)
    return float(result["avg_ts"])
