"""`export hf` of models that are known by name only, against `cp` and against the same weights modelled."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from .harness import Bench
from .models import LLAMA_1B, UNKNOWN, Shapes, copy_tokenizer, llama_shapes, write_safetensors

TARGET = "1.1x, 256 MB"
MIXTURE = LLAMA_1B | UNKNOWN | {"hidden_size": 1024, "num_experts": 256}
EXPERT_WIDTH = 64


def run(bench: Bench) -> None:
    modelled, unknown = bench.model, bench.model_by_name
    commands = {
        "modelled, to fp16": bench.command("hf", modelled, "--dtype", "fp16"),
        "by name, to fp16": bench.command("hf", unknown, "--dtype", "fp16"),
        "by name, resharded": bench.command("hf", unknown, "--max-shard-size", "500MB"),
    }
    bench.against_cp(modelled, commands, target=TARGET)
    config = MIXTURE | {"num_hidden_layers": bench.layers(24)}
    mixture = bench.cached("unknown-mixture", lambda path: _write_mixture(path, config))
    matrices = 3 * config["num_experts"] * config["num_hidden_layers"]
    bench.export(f"by name, {matrices:,} small expert matrices", "hf", mixture, "--dtype", "fp16", target=TARGET)


def _write_mixture(path: Path, config: dict[str, Any]) -> None:
    """Each matrix of an expert is 128 kB, where those of Qwen3.5-35B-A3B are 2 MB."""
    (path / "config.json").write_text(json.dumps(config))
    write_safetensors(path / "model.safetensors", _mixture_shapes(config))
    copy_tokenizer(path)


def _mixture_shapes(config: dict[str, Any]) -> Shapes:
    shapes = {name: shape for name, shape in llama_shapes(config).items() if ".mlp." not in name}
    hidden = config["hidden_size"]
    expert = {
        "gate_proj": (EXPERT_WIDTH, hidden),
        "up_proj": (EXPERT_WIDTH, hidden),
        "down_proj": (hidden, EXPERT_WIDTH),
    }
    for layer in range(config["num_hidden_layers"]):
        for index in range(config["num_experts"]):
            prefix = f"model.layers.{layer}.mlp.experts.{index}"
            shapes |= {f"{prefix}.{name}.weight": shape for name, shape in expert.items()}
    return shapes
