"""Every target into memory, where no disk sets the pace; and how the ratio moves with the size."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from .harness import Bench, size_of
from .models import llama

MEMORY = Path("/dev/shm")
TARGETS = ("hf", "trtllm", "yalm", "gguf", "opennmt", "onnx")
SPLIT_EMBEDDING = ("--parallel-embedding", "vocab")
GOAL = "1.0x"
LAYERS = (4, 40)
"""They make 0.76 and 3.9 GB."""


class _InMemory(Bench):
    def prepare(self, source: Path, cold: bool) -> None:
        """A virtual machine gives free memory back to its host, and getting it again doubles any time at random."""
        super().prepare(source, cold)
        with tempfile.TemporaryFile(dir=MEMORY) as file:
            os.posix_fallocate(file.fileno(), 0, size_of(source) * 5 // 4 + (128 << 20))


def run(bench: Bench) -> None:
    source = bench.model
    with tempfile.TemporaryDirectory(dir=MEMORY) as folder:
        there = _InMemory(Path(folder), bench.runs, bench.results)
        commands = {f"{kind} into memory": there.command(kind, source, "--dtype", "fp16") for kind in TARGETS}
        commands["trtllm --tp 2 into memory"] = [*commands["trtllm into memory"], "--tp", 2, *SPLIT_EMBEDDING]
        commands["by name into memory"] = there.command("hf", bench.model_by_name, "--dtype", "fp16")
        there.against_cp(source, commands, target=GOAL)
        for layers in () if bench.quick else LAYERS:
            source = llama(bench.folder, f"llama-{layers}-layers", num_hidden_layers=layers)
            name = f"trtllm into memory, {size_of(source) / 1e9:.2g} GB"
            there.export(name, "trtllm", source, "--dtype", "fp16", target=GOAL)
