"""The C++ engine on a mixture of experts (1.1B weights, 8 of 32 experts) in 4 bits, beside a native llama.cpp."""

from __future__ import annotations

from .engine_peer import files_of, in_turns, report_rate, report_setting
from .harness import Bench
from .trtllm import _granite_moe


def run(bench: Bench) -> None:
    ours, theirs = in_turns(bench, files_of(_granite_moe(bench.folder), 4))
    report_setting(bench)
    for phase, rate in ours.items():
        report_rate(bench, f"experts, 4 bits, {phase}", rate, theirs.get(phase))
