"""Hugging Face folders: a config.json beside safetensors or torch files."""

from __future__ import annotations

from dataclasses import replace

from ...canonical.checkpoint import WEIGHT_SUFFIXES
from ...canonical.model import Model
from ...common.errors import InputError, listing
from ...common.fields import Fields
from ...runtime_formats import mlx
from ...runtime_formats.text import read_fields
from ...storage.location import Location
from ...tensors.tensor import Tensor
from ..base import Overrides, Reader
from ..common.generation import generation_file
from .misplaced import TOWER
from .model import read_model
from .weights import ENTRIES, WeightFiles, entry_file, read_weights

__all__ = ["READER", "read_model"]


def detect(source: Location) -> bool:
    """Mistral's and Meta's repositories have a config.json beside their native files, which other readers take."""
    names = source.folder.names()
    if source.is_file():
        ours = source.name.endswith(WEIGHT_SUFFIXES) and not source.name.startswith(("consolidated", "adapter_model"))
        return source.name in ENTRIES or ("config.json" in names and (ours or source.name == "config.json"))
    has_weights = any(name in names for name in ENTRIES)
    return has_weights or ("config.json" in names and not {"params.json", "adapter_config.json"} & set(names))


def read(source: Location, overrides: Overrides) -> Model:
    folder = source.folder
    if "config.json" not in folder.names():
        raise InputError(
            f"{folder} has weights but no config.json. Copy there the one of the model that they came from."
        )

    found: list[WeightFiles] = []

    def weights(config: Fields) -> dict[str, Tensor]:
        found.append(read_weights(entry_file(source, config)))
        _refuse_mlx(found[0], config, folder)
        return found[0].tensors

    model = read_model(
        read_fields(folder / "config.json"),
        generation_file(folder),
        overrides,
        weights,
        str(source),
        folder,
        is_published=True,
    )
    checkpoint = model.checkpoint
    assert checkpoint
    return replace(model, checkpoint=replace(checkpoint, weight_files=found[0].files))


def _refuse_mlx(weights: WeightFiles, config: Fields, folder: Location) -> None:
    """A tower in MLX's order matters only to an export that keeps it. MLX's quantised models are known by name."""
    odd = [name for name in mlx.rearranged(weights.tensors, folder, weights.files) if not TOWER.match(name)]
    if odd and "quantization" not in config.values:
        raise InputError(f"{folder} was converted for MLX, which rearranges {listing(odd, 2)}. {mlx.ADVICE}")


READER = Reader("hf", detect, read)
