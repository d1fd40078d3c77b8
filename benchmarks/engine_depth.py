"""The C++ engine on a long prompt and after it, on the 1.17B model in 4 bits, beside a native llama.cpp."""

from __future__ import annotations

from .engine_peer import compare
from .harness import Bench


def run(bench: Bench) -> None:
    compare(bench, bench.model, 4, tokens=1024 if bench.quick else 4096)
