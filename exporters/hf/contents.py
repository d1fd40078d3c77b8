"""What a Hugging Face folder is to hold, before it is cut into files."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ...families.naming import Slot
from ...tensors.dtypes import DType
from ...tensors.tensor import Tensor


@dataclass
class Contents:
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    """By their names in the folder, and not yet rounded."""
    dtypes: dict[str, DType]
    """What each tensor is rounded to when it is written. One that is not listed keeps its bytes."""
    files: dict[str, bytes | Tensor]
    """All but config.json and the weights."""
    slots: dict[str, Slot] | None = None
    """What each tensor is, if the model is modelled."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    command: list[str] | None = None
    """What takes the folder's path as its last argument, if transformers does not."""

    def rounded(self) -> dict[str, Tensor]:
        return {name: tensor.astype(self.dtypes.get(name, tensor.dtype)) for name, tensor in self.tensors.items()}
