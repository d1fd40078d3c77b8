"""What a container holds, and what a trainer says of its model."""

from __future__ import annotations

from dataclasses import dataclass

from ...canonical.config import Config
from ...tensors.dtypes import DType
from ..common.tensor_parallel import Slices


@dataclass(frozen=True)
class Settings:
    """From a trainer's own arguments or YAML."""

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
