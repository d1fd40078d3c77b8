"""`export hf` of models that are known by name only, against `cp` and against the same weights modelled."""

from __future__ import annotations

import json
from pathlib import Path

from .harness import Bench
from .models import LLAMA_1B, UNKNOWN, Shapes, by_name, cached, copy_tokenizer, llama, llama_shapes, write_safetensors

TARGET = "1.1x, 256 MB"
MIXTURE = LLAMA_1B | UNKNOWN | {"hidden_size": 1024, "num_hidden_layers": 24, "num_experts": 256}
EXPERT_WIDTH = 64


def run(bench: Bench) -> None:
    modelled, unknown = llama(bench.folder), by_name(bench.folder)
    commands = {
        "modelled, to fp16": bench.command("hf", modelled, "--dtype", "fp16"),
        "by name, to fp16": bench.command("hf", unknown, "--dtype", "fp16"),
        "by name, resharded": bench.command("hf", unknown, "--max-shard-size", "500MB"),
    }
    bench.against_cp(modelled, commands, target=TARGET)
    mixture = cached(bench.folder / "unknown-mixture", _write_mixture)
    bench.export("by name, 18,432 small expert matrices", "hf", mixture, "--dtype", "fp16", target=TARGET)


def _write_mixture(path: Path) -> None:
    """Each matrix of an expert is 128 kB, where those of Qwen3.5-35B-A3B are 2 MB."""
    (path / "config.json").write_text(json.dumps(MIXTURE))
    write_safetensors(path / "model.safetensors", _mixture_shapes())
    copy_tokenizer(path)


def _mixture_shapes() -> Shapes:
    shapes = {name: shape for name, shape in llama_shapes(MIXTURE).items() if ".mlp." not in name}
    hidden = MIXTURE["hidden_size"]
    expert = {
        "gate_proj": (EXPERT_WIDTH, hidden),
        "up_proj": (EXPERT_WIDTH, hidden),
        "down_proj": (hidden, EXPERT_WIDTH),
    }
    for layer in range(MIXTURE["num_hidden_layers"]):
        for index in range(MIXTURE["num_experts"]):
            prefix = f"model.layers.{layer}.mlp.experts.{index}"
            shapes |= {f"{prefix}.{name}.weight": shape for name, shape in expert.items()}
    return shapes
