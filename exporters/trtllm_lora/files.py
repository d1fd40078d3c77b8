"""The two forms of an adapter: PEFT's folder, and the arrays that a request to the C++ runtime or Triton carries."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...runtime_formats.npy import npy_header
from ...runtime_formats.plan import OutputFile, Segment
from ...runtime_formats.safetensors import safetensors_file
from ...runtime_formats.text import json_bytes
from ...tensors.compose import zeros
from ...tensors.tensor import Tensor
from .adapter import Entry
from .modules import MODULE_IDS


def peft_files(entries: Sequence[Entry], rank: int) -> list[OutputFile]:
    tensors: dict[str, Tensor] = {}
    for layer, module, factors in entries:
        for expert, (b, a) in enumerate(factors):
            stem = f"base_model.model.model.layers.{layer}.{module.peft.format(expert)}"
            tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": rank,
        "use_rslora": False,
        "target_modules": sorted({entry.module.peft.rpartition(".")[2] for entry in entries}),
    }
    weights = safetensors_file("adapter_model.safetensors", tensors, {"format": "pt"})
    return [OutputFile("adapter_config.json", [json_bytes(config)]), weights]


def array_files(entries: Sequence[Entry], rank: int) -> list[OutputFile]:
    """A row for each module of each layer: A, then B, then zeros. Experts' matrices are stacked."""
    rows = [[*(pair.a for pair in entry.factors), *(pair.b for pair in entry.factors)] for entry in entries]
    sizes, dtype = [sum(matrix.size for matrix in row) for row in rows], rows[0][0].dtype
    weights: list[Segment] = [npy_header((1, len(rows), max(sizes)), dtype)]
    for row, size in zip(rows, sizes, strict=True):
        weights += [*row, zeros((max(sizes) - size,), dtype)]
    config = np.array([[[MODULE_IDS[entry.module.target], entry.layer, rank] for entry in entries]], "<i4")
    return [
        OutputFile("model.lora_config.npy", [npy_header(config.shape, config.dtype), config.tobytes()]),
        OutputFile("model.lora_weights.npy", weights),
    ]
