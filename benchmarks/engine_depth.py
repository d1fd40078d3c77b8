"""The C++ engine's decoding after 4,096 tokens, on the 1.17B model in 4 bits, beside a native llama.cpp."""

from __future__ import annotations

import statistics

from weightcast.engines.native import NativeSession

from .engine_peer import THREADS, decoding_rate, files_of, peer_rates, random_ids, report_rate, report_setting
from .harness import Bench
from .models import llama

DEPTH = 4096


def run(bench: Bench) -> None:
    files = files_of(llama(bench.folder), 4)
    session = NativeSession(files.yalm, THREADS)
    session.feed(random_ids(session, DEPTH))
    ours = statistics.median(decoding_rate(session) for _ in range(bench.runs))  # Each run starts a little deeper.
    theirs = peer_rates(files.gguf, prompt=0, depth=DEPTH, runs=bench.runs)
    report_setting(bench)
    report_rate(bench, f"4 bits, decoding after {DEPTH:,} tokens", ours, theirs.get("decoding"))
