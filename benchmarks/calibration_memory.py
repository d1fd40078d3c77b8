"""GPTQ of the widest layers within `--max-memory 8GB`. Few tokens keep it short: each adds 4 bytes a hidden channel."""

from __future__ import annotations

import json
import os
from pathlib import Path

from .harness import Bench, timed
from .models import cached, copy_tokenizer, llama, write_safetensors
from .sparse import QWEN3_235B, qwen3_moe_tensors

TOKENS = 2048
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
EXPERTS = QWEN3_235B | {"hidden_size": 3072, "moe_intermediate_size": 1024, "num_experts": 256, "vocab_size": 49152}
"""Their Hessians would take 10.7 GB together."""


def run(bench: Bench) -> None:
    if bench.quick:
        return measure(bench, "a few layers of the 1.17B model", bench.model)
    measure(bench, "two layers of Llama 3.1 70B", llama(bench.folder, "llama-70b-2", **LLAMA_70B, num_hidden_layers=2))
    measure(bench, "one layer of 256 experts", cached(bench.folder / "experts-256", _write_experts))


def measure(bench: Bench, name: str, source: Path) -> None:
    bench.clear()
    flags = ["--quant", "int4-group", "--calibrate", "builtin", "--calibrate-tokens", TOKENS, "--max-memory", "8GB"]
    found = timed(bench.command("hf", source, *flags), env=os.environ | {"XDG_CACHE_HOME": str(bench.out / "cache")})
    bench.report(name, "8,000 MB", megabytes=found.megabytes, cpu_seconds=found.cpu_seconds)
    bench.clear()


def _write_experts(folder: Path) -> None:
    config = EXPERTS | {"num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    write_safetensors(folder / "model.safetensors", {name: shape for name, _, shape in qwen3_moe_tensors(config)})
    copy_tokenizer(folder)
