"""How long the whole command takes to refuse input past each limit, with its memory capped at 1 GB."""

from __future__ import annotations

from tests.support.oversized import CASES, cap_memory

from .harness import WEIGHTCAST, Bench
from .models import llama

REFUSED = 2


def run(bench: Bench) -> None:
    for name, case in CASES.items():
        bench.clear()
        command = [WEIGHTCAST, *case.command(bench.out / "source", llama(bench.folder))]
        bench.seconds(name, "10 s", command, REFUSED, preexec_fn=cap_memory)
