"""How soon `plan` answers for a model of 405 billion parameters."""

from __future__ import annotations

import json
import math
from pathlib import Path

from .harness import WEIGHTCAST, Bench
from .models import LLAMA_1B, cached, llama_shapes

LLAMA_405B = LLAMA_1B | {
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


def run(bench: Bench) -> None:
    source = cached(bench.folder / "sparse-llama-405b", _write_sparse)
    for gpus in ("8xH200", "2xL40S"):  # Nothing fits the second, so larger counts are tried too.
        bench.seconds(f"plan, 405B on {gpus}", "2 s", [WEIGHTCAST, "plan", source, "--gpus", gpus])


def _write_sparse(folder: Path) -> None:
    """A file of the full size that takes no space."""
    header, offset = {}, 0
    for name, shape in llama_shapes(LLAMA_405B).items():
        span = [offset, offset := offset + 2 * math.prod(shape)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": span}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + offset)
    (folder / "config.json").write_text(json.dumps(LLAMA_405B))
