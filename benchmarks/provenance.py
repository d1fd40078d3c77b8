"""What --sha256 adds to an export, against `sha256sum` of the output; and whether --max-memory holds."""

from __future__ import annotations

from collections import defaultdict

from .harness import Bench, Run, files_in, summary, timed, warm
from .models import llama

BOUNDS = {"hf": (), "trtllm": ("--tp", 4, "--dtype", "fp16"), "yalm": ("--quant", "int8")}
MAX_MEGABYTES = 200


def run(bench: Bench) -> None:
    source = llama(bench.folder)
    for target in ("hf", "opennmt"):
        runs: dict[str, list[Run]] = defaultdict(list)
        for _ in range(bench.runs):
            for name, flags in (("plain", ()), ("hashed", ("--sha256",))):
                bench.clear()
                warm(source)
                runs[name].append(timed(bench.command(target, source, *flags)))
            warm(bench.out)
            runs["sha256sum"].append(timed(["sha256sum", *files_in(bench.out)]))
        plain, hashed, baseline = (summary(each).seconds for each in runs.values())
        figures = {"plain_seconds": plain, "seconds": hashed, "sha256sum_seconds": baseline}
        bench.report(f"{target} --sha256", "1x sha256sum", times_sha256sum=(hashed - plain) / baseline, **figures)
    for target, options in BOUNDS.items():
        bench.clear()
        bounded = timed(bench.command(target, source, *options, "--threads", 64, "--max-memory", f"{MAX_MEGABYTES}MB"))
        bench.report(f"{target} --threads 64 --max-memory", f"{MAX_MEGABYTES} MB", megabytes=bounded.megabytes)
