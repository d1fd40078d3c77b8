"""What a trainer saved: its tensors, and what its own arguments or YAML say of the model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ...canonical.config import Config
from ...common import limits
from ...common.errors import UnsupportedError
from ...common.fields import Fields, count
from ...runtime_formats.text import read_yaml
from ...storage.location import Location
from ...tensors.dtypes import DType
from ...tensors.tensor import Tensor
from ..common.tensor_parallel import Slices


@dataclass(frozen=True)
class Settings:
    origin: str
    config: Config | None
    doubt: str = ""
    """Why there is no config, as the rest of a sentence about `origin`."""
    dtype: DType | None = None
    adjacent_pairs: bool = False
    """Rope turns neighbouring rows together."""
    norms_less_one: bool | None = None
    """Whether gains are stored less 1. None if they are stored as the config's family stores them."""
    most_padding: int | None = None
    """How many rows padding can have added to the vocabulary, if that is known."""
    tokens: int | None = None
    """The size of the vocabulary before padding, if that is known."""


@dataclass(frozen=True)
class Saved:
    layout: str
    slices: Slices
    """By the trainer's names. Only Megatron's rank folders have more than one slice of a tensor."""
    dtype: DType | None = None
    """That of training, where the container shows it."""
    settings: Settings | None = None
    has_frozen: bool | None = None
    """Whether the weights that training did not change were saved. None if the container does not say."""
    sizes_unknown: bool = False
    """Whether the shapes only follow from the parts that were found."""

    @property
    def first_slices(self) -> dict[str, Tensor]:
        return {name: slices[0] for name, slices in self.slices.items()}


def find_yaml(folders: Iterable[Location], name: str) -> Fields | None:
    """The first file of that name."""
    file = next((folder / name for folder in folders if name in folder.names()), None)
    return read_yaml(file, "Repair it, or remove it and give --config.") if file else None


def layer_count(fields: Fields, key: str) -> int:
    limits.within(f"{fields.origin}: {key}", layers := fields.get(key, count), limits.LAYERS)
    return layers


def refuse_unless(fields: Fields, neutral: Mapping[str, Any], trainer: str) -> None:
    """`neutral` has the settings that change the model in a way that is not read, each with the value that does not."""
    for key, value in neutral.items():
        if (stated := fields.raw(key)) is not None and stated != value and (stated or value):
            shown = stated if isinstance(stated, str | int | float) else "something"
            raise UnsupportedError(
                f"{fields.origin} sets {key} to {shown}, which changes what the weights mean, and which weightcast "
                f"does not read. Convert the checkpoint to Hugging Face with {trainer}'s own tools."
            )
