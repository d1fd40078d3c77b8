"""Planning the largest mixtures, each beside a tenth of itself."""

from __future__ import annotations

import math
from typing import Any

from .harness import WEIGHTCAST, Bench, Command, summary, timed
from .models import UNKNOWN
from .sparse import kimi_k2, qwen3_235b

QWEN_SIZES = ((94, 128), (235, 512))
"""Layers and experts: Qwen3-235B, and ten times its expert tensors within the 512 experts that llama.cpp takes."""
QWEN_TARGETS = {"hf": (), "trtllm": ("--tp", 8), "yalm": (), "gguf": (), "onnx": ()}
"""OpenNMT-py takes no mixtures."""


def run(bench: Bench) -> None:
    _qwen(bench)
    _kimi(bench)


def _qwen(bench: Bench) -> None:
    sizes = ((2, 128), (20, 128)) if bench.quick else QWEN_SIZES
    tensors = f"{3 * math.prod(sizes[1]):,} expert tensors"

    def compare(name: str, target: str, *flags: object, **changes: Any) -> None:
        commands = []
        for layers, experts in sizes:
            config = {"num_hidden_layers": layers, "num_experts": experts, **changes}
            source = qwen3_235b(bench.folder, f"sparse-qwen-{layers}-{changes.get('model_type', 'moe')}", **config)
            commands.append(bench.command(target, source, *flags, "--dry-run"))
        _compare(bench, f"{tensors}, {name}", "384 MB", *commands)

    for target, flags in QWEN_TARGETS.items():
        compare(target, target, "--dtype", "fp16", *flags)
    compare("by name", "hf", "--dtype", "fp16", **UNKNOWN)


def _kimi(bench: Bench) -> None:
    """It is known by name under an unknown model type, and modelled under DeepSeek's."""
    for model_type, targets in (("unknown", ["hf"]), ("deepseek_v3", ["hf", "yalm", "gguf"])):
        sources = [
            kimi_k2(bench.folder, f"sparse-{model_type}-{layers}", model_type=model_type, num_hidden_layers=layers)
            for layers in ((2, 7) if bench.quick else (7, 61))
        ]
        for target in targets:
            tenth, whole = (bench.command(target, source, "--dry-run") for source in sources)
            _compare(bench, f"Kimi K2 as {model_type}, {target}", "5 s, 256 MB", tenth, whole)
        tenth, whole = ([WEIGHTCAST, "inspect", source] for source in sources)
        _compare(bench, f"Kimi K2 as {model_type}, inspect", "2 s", tenth, whole)


def _compare(bench: Bench, name: str, goal: str, tenth: Command, whole: Command) -> None:
    turns = [[timed(command) for command in (tenth, whole)] for _ in range(bench.runs)]
    small, ours = map(summary, zip(*turns, strict=True))
    figures = {"seconds": ours.seconds, "megabytes": ours.megabytes}
    figures |= {"tenth_seconds": small.seconds, "tenth_megabytes": small.megabytes}
    bench.report(name, goal, **figures)
