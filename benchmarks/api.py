"""`weightcast.export` in a running program, of a folder and of a module in memory, against `save_pretrained`."""

from __future__ import annotations

import functools
import os
import statistics
import time
from collections.abc import Callable

import torch
import transformers

import weightcast

from .harness import Bench, timed, warm


def run(bench: Bench) -> None:
    source, out = bench.model, bench.output("hf")
    transformers.logging.disable_progress_bar()
    module = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    for parameter in module.parameters():  # They would otherwise still lie in the mapped file.
        parameter.data = parameter.data.clone()
    actions: dict[str, Callable[[], object]] = {
        "export() of a folder": functools.partial(weightcast.export, source, out, "hf"),
        "export() of a module": functools.partial(weightcast.export, module, out, "hf", tokenizer=source),
        "transformers' save_pretrained": functools.partial(module.save_pretrained, out),
    }
    copies, seconds = [], {name: list[float]() for name in actions}
    for _ in range(bench.runs):
        bench.clear()
        warm(source)
        copies.append(timed(["cp", "-rL", "--reflink=never", source, out]).seconds)
        for name, action in actions.items():
            bench.clear()
            seconds[name].append(_seconds(action))
    for name, times in seconds.items():
        median, cp = statistics.median(times), statistics.median(copies)
        bench.report(name, "1.1x" if name.startswith("export") else "", times_cp=median / cp, seconds=median)


def _seconds(action: Callable[[], object]) -> float:
    os.sync()
    started = time.perf_counter()
    action()
    os.sync()
    return time.perf_counter() - started
