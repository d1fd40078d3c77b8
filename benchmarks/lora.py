"""Merging a rank-16 adapter on every linear module of the 1.17B model, against `cp`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .harness import Bench
from .models import LLAMA_1B, llama_shapes, write_safetensors

RANK = 16


def run(bench: Bench) -> None:
    source = bench.model
    commands = {
        f"hf, LoRA of rank {RANK}": bench.command("hf", source, "--lora", adapter(bench)),
        f"trtllm --tp 4, LoRA of rank {RANK}": bench.command("trtllm", source, "--lora", adapter(bench), "--tp", 4),
    }
    bench.against_cp(source, commands, target="1.1x, 256 MB")


def adapter(bench: Bench) -> Path:
    """One for `bench.model`."""
    return bench.cached(f"lora-{RANK}", lambda path: write_adapter(path, bench.config))


def write_adapter(path: Path, config: Mapping[str, Any] = LLAMA_1B) -> None:
    shapes = {}
    for name, shape in llama_shapes(config).items():
        if name.endswith("_proj.weight"):
            module = "base_model.model." + name.removesuffix(".weight")
            shapes |= {f"{module}.lora_A.weight": (RANK, shape[1]), f"{module}.lora_B.weight": (shape[0], RANK)}
    write_safetensors(path / "adapter_model.safetensors", shapes)
    (path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK}))
