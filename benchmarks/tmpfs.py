"""Every target into memory, where no disk sets the pace; and how the ratio moves at ten times the bytes."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path

from .harness import Bench, size_of
from .models import by_name, llama

MEMORY = Path("/dev/shm")
TARGETS = ("hf", "trtllm", "yalm", "gguf", "opennmt", "onnx")
GOAL = "1.0x"
LAYERS = (4, 80)
"""They make 0.76 and 7.5 GB. Ten times the usual model does not fit into memory twice."""


def run(bench: Bench) -> None:
    source = llama(bench.folder)
    with tempfile.TemporaryDirectory(dir=MEMORY) as folder:
        there = replace(bench, folder=Path(folder))
        commands = {f"{kind} into memory": there.command(kind, source, "--dtype", "fp16") for kind in TARGETS}
        commands["by name into memory"] = there.command("hf", by_name(bench.folder), "--dtype", "fp16")
        there.against_cp(source, commands, target=GOAL)
        for layers in () if bench.quick else LAYERS:
            source = llama(bench.folder, f"llama-{layers}-layers", num_hidden_layers=layers)
            name = f"trtllm into memory, {size_of(source) / 1e9:.2g} GB"
            there.export(name, "trtllm", source, "--dtype", "fp16", target=GOAL)
