"""Planning the largest mixtures, each beside a tenth of itself."""

from __future__ import annotations

from .harness import WEIGHTCAST, Bench, Command, summary, timed
from .models import UNKNOWN
from .sparse import kimi_k2, qwen3_235b

SIZES: dict[str, dict[str, int]] = {"usual": {}, "large": {"num_experts": 512, "num_hidden_layers": 235}}
"""Ten times the expert tensors, within the 512 experts that llama.cpp takes."""
QWEN_TARGETS = {"hf": (), "trtllm": ("--tp", 8), "yalm": (), "gguf": (), "onnx": ()}
"""OpenNMT-py takes no mixtures."""


def run(bench: Bench) -> None:
    _qwen(bench)
    _kimi(bench)


def _qwen(bench: Bench) -> None:
    usual, large = (qwen3_235b(bench.folder, f"sparse-qwen-{size}", **SIZES[size]) for size in SIZES)
    for target, flags in QWEN_TARGETS.items():
        tenth, whole = (bench.command(target, source, *flags, "--dry-run") for source in (usual, large))
        _compare(bench, f"361,000 tensors, {target}", "384 MB", tenth, whole)
    by_name = (qwen3_235b(bench.folder, f"sparse-unknown-{size}", **SIZES[size], **UNKNOWN) for size in SIZES)
    tenth, whole = (bench.command("hf", source, "--dry-run") for source in by_name)
    _compare(bench, "361,000 tensors, by name", "384 MB", tenth, whole)


def _kimi(bench: Bench) -> None:
    """It is known by name under an unknown model type, and modelled under DeepSeek's."""
    for model_type, targets in (("unknown", ["hf"]), ("deepseek_v3", ["hf", "yalm", "gguf"])):
        sources = [
            kimi_k2(bench.folder, f"sparse-{model_type}-{layers}", model_type=model_type, num_hidden_layers=layers)
            for layers in (7, 61)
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
