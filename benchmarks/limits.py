"""How long the whole command takes to refuse input past each limit, with its memory capped at 1 GB."""

from __future__ import annotations

from tests.support.oversized import CASES, cap_memory

from .harness import WEIGHTCAST, Bench

REFUSED = 2


def run(bench: Bench) -> None:
    for name, case in list(CASES.items())[:: 4 if bench.quick else 1]:
        bench.clear()
        command = [WEIGHTCAST, *case.command(bench.out / "source", bench.model)]
        bench.seconds(name, "10 s", command, REFUSED, preexec_fn=cap_memory)
