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
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

import weightcast
from weightcast.engines.native import NativeSession, available_kernels
from weightcast.jobs.container import usable_cores

from .harness import Bench
from .models import cached

PROMPT, STEPS = 128, 32
THREADS = usable_cores()
CONTEXT = 8192
LLAMA_BENCH = os.environ.get("WEIGHTCAST_BENCH_LLAMA_BENCH")
_OPTIONS = {
    16: ({"dtype": "fp16"}, {"dtype": "fp16"}),
    8: ({"quant": "int8"}, {"quant": "q8_0"}),
    4: ({"quant": "int4"}, {"quant": "q4_0"}),
}


class Files(NamedTuple):
    yalm: Path
    gguf: Path


def files_of(source: Path, bits: int) -> Files:
    """They are kept beside the source, which spares later runs the exports."""

    def build(folder: Path) -> None:
        for target, options in zip(Files._fields, _OPTIONS[bits], strict=True):
            overrides = {"max_position_embeddings": CONTEXT}
            weightcast.export(source, folder / f"model.{target}", target, overrides=overrides, **options)
        if bits == 4:
            _as_llama_cpp_makes_it(folder / "model.gguf")

    folder = cached(source.with_name(f"{source.name}-{bits}-bits"), build)
    return Files(folder / "model.yalm", folder / "model.gguf")


def _as_llama_cpp_makes_it(file: Path) -> None:
    """Its own Q4_0 has the head in 6 bits, not 8, and so decodes faster. scripts/install-llama-cpp brings the tool."""
    tool, made = Path(__file__).parents[1] / ".tools/llama.cpp/bin/llama-quantize", file.with_name("made.gguf")
    subprocess.run([tool, "--allow-requantize", file, made, "Q4_0"], capture_output=True, check=True)
    made.replace(file)


def random_ids(session: NativeSession, count: int) -> list[int]:
    return np.random.default_rng(count).integers(session.vocab_size, size=count).tolist()


def rate_of(session: NativeSession, batches: Iterable[list[int]]) -> float:
    """Tokens a second, without sampling."""
    start, tokens = time.perf_counter(), 0
    for batch in batches:
        session.feed(batch)
        tokens += len(batch)
    return tokens / (time.perf_counter() - start)


def decoding_rate(session: NativeSession) -> float:
    return rate_of(session, [[id] for id in random_ids(session, STEPS)])


def peer_rates(file: Path, prompt: int = PROMPT, depth: int = 0, runs: int = 1) -> dict[str, float]:
    """By phase, the median. Empty without a peer."""
    if not LLAMA_BENCH:
        return {}
    flags = ["-m", file, "-t", THREADS, "-p", prompt, "-n", STEPS, "-d", depth, "-r", runs, "-o", "json"]
    tests = json.loads(subprocess.run([LLAMA_BENCH, *map(str, flags)], capture_output=True, check=True).stdout)
    return {"prompt" if test["n_prompt"] else "decoding": statistics.median(test["samples_ts"]) for test in tests}


def in_turns(bench: Bench, files: Files) -> tuple[dict[str, float], dict[str, float]]:
    """Our medians and the peer's. As llama-bench measures: after a warm-up, each phase from an empty cache."""
    session = NativeSession(files.yalm, THREADS)
    prompt = [random_ids(session, PROMPT)]
    rate_of(session, prompt)
    ours, theirs = defaultdict(list), defaultdict(list)
    for _ in range(bench.runs):
        session.reset()
        ours["prompt"].append(rate_of(session, prompt))
        session.reset()
        ours["decoding"].append(decoding_rate(session))
        for phase, rate in peer_rates(files.gguf).items():
            theirs[phase].append(rate)
    return _medians(ours), _medians(theirs)


def _medians(samples: Mapping[str, list[float]]) -> dict[str, float]:
    return {phase: statistics.median(rates) for phase, rates in samples.items()}


def report_setting(bench: Bench) -> None:
    bench.report(f"{THREADS} threads, {available_kernels()[0]}" + ("" if LLAMA_BENCH else "; llama.cpp is not named"))


def report_rate(bench: Bench, name: str, ours: float, theirs: float | None, target: str = "", **more: float) -> None:
    beside = {"llama_cpp": theirs, "times_llama_cpp": ours / theirs} if theirs else {}
    bench.report(name, target, tokens_per_second=ours, **beside, **more)
