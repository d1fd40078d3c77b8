"""xIELU's numbers, which are tensors in the model and keys in a file. So planning reads these few weights."""

from __future__ import annotations

import numpy as np

from ...canonical.parts.mlp import XIELU
from ...runtime_formats.gguf.writer import Value
from ...tensors.dtypes import F32
from ...tensors.tensor import Tensor

MODULES = {f"mlp.{number}.weight": f"xielu.{number}" for number in XIELU}
"""For a naming: each tensor's name ends in that of its key."""


def take_xielu(tensors: dict[str, Tensor]) -> tuple[dict[str, Value], list[Tensor]]:
    """Remove those from `tensors`, and return their keys and them. Each key lists the layers' numbers."""
    keys: dict[str, Value] = {}
    taken = []
    for key in MODULES.values():
        if by_layer := [tensors.pop(name) for name in list(tensors) if name.endswith(f".{key}")]:
            keys[key] = np.concatenate([each.numpy(F32) for each in by_layer])
            taken += by_layer
    return keys, taken
