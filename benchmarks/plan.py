"""How soon `plan` answers for a model of 405 billion parameters."""

from __future__ import annotations

from .harness import WEIGHTCAST, Bench
from .sparse import llama_405b


def run(bench: Bench) -> None:
    source = llama_405b(bench.folder)
    for gpus in ("8xH200", "2xL40S"):  # Nothing fits the second, so larger counts are tried too.
        bench.seconds(f"plan, 405B on {gpus}", "2 s", [WEIGHTCAST, "plan", source, "--gpus", gpus])
