"""What a Hugging Face folder is to hold, before it is cut into files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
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
    slots: Mapping[str, Slot] | None = None
    """What each tensor is, if the model is modelled."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    settled: list[str] = field(default_factory=list)
    """As `Plan.settled`."""

    def take_rounded(self) -> Iterator[tuple[str, Tensor]]:
        """Hands the tensors over, and keeps none."""
        tensors, dtypes, self.tensors, self.dtypes = self.tensors, self.dtypes, {}, {}
        for name, tensor in tensors.items():
            yield name, tensor.astype(dtypes[name]) if name in dtypes else tensor
