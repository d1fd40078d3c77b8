"""The C++ engine on a mixture of experts (1.1B weights, 8 of 32 experts) in 4 bits, beside a native llama.cpp."""

from __future__ import annotations

from .engine_peer import compare
from .harness import Bench
from .trtllm import _granite_moe


def run(bench: Bench) -> None:
    compare(bench, _granite_moe(bench), 4)
