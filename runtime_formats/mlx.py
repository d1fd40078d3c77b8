"""MLX writes safetensors under Hugging Face's names, but stores some tensors in an order of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..storage.location import Location
from ..tensors.tensor import Tensor
from .safetensors import read_safetensors

ADVICE = "Export the model that it was converted from."


def rearranged(tensors: Mapping[str, Tensor], folder: Location, files: Sequence[str]) -> list[str]:
    """The names of the tensors that only MLX reads right, if it wrote these files.

    Its convolutions have their channels last, and its experts are stacked under names of its own. A model with either
    may also have 1 added to its gains. All other models it stores as transformers does.
    """
    names = [name for name, tensor in tensors.items() if len(tensor.shape) > 2 and name.endswith(".weight")]
    file = next((name for name in files if name.endswith(".safetensors")), None)
    if names and file and read_safetensors(folder / file).metadata.get("format") == "mlx":
        return names
    return []
