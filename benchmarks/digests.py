"""What --sha256 adds to an export, against `sha256sum` of the output."""

from __future__ import annotations

from pathlib import Path

from .harness import Bench, files_in, timed, warm


def run(bench: Bench) -> None:
    source = bench.model
    for target in ("hf", "opennmt"):  # Once each, since hashing the model may take half a minute.
        plain, hashed = (_seconds(bench, target, source, *flags) for flags in ((), ("--sha256",)))
        warm(bench.out)
        baseline = timed(["sha256sum", *files_in(bench.out)]).seconds
        figures = {"plain_seconds": plain, "seconds": hashed, "sha256sum_seconds": baseline}
        bench.report(f"{target} --sha256", "1x sha256sum", times_sha256sum=(hashed - plain) / baseline, **figures)


def _seconds(bench: Bench, target: str, source: Path, *flags: str) -> float:
    bench.clear()
    warm(source)
    return timed(bench.command(target, source, *flags)).seconds
