"""What a container holds."""

from __future__ import annotations

from dataclasses import dataclass

from ...tensors.dtypes import DType
from ...tensors.tensor import Tensor
from ..common.tensor_parallel import Slices
from .settings import Settings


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
