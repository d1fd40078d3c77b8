"""A checkpoint's tensors with one expert standing for all that are stored like it, so that sizes add up quickly."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ..tensors.tensor import Tensor

_EXPERTS = ".experts."


class Folded(NamedTuple):
    tensors: Mapping[str, Tensor]
    counts: Mapping[str, int]
    """How many experts each mixture has, by what its names start with. One that is not listed is not folded."""

    def copies(self, name: str) -> int:
        """How many tensors the one of this name stands for."""
        mixture, _, rest = name.partition(_EXPERTS)
        return self.counts.get(mixture, 1) if rest[:1].isdigit() else 1


def folded(tensors: Mapping[str, Tensor]) -> Folded:
    """Nothing is folded unless, in each mixture, all experts have the same tensors in the same dtypes and shapes."""
    kept: dict[str, Tensor] = {}
    found: Counter[str] = Counter()
    for name, tensor in tensors.items():
        mixture, _, rest = name.partition(_EXPERTS)
        number, _, part = rest.partition(".")
        if number.isdigit():
            name = f"{mixture}{_EXPERTS}0.{part}"
            found[name] += 1
        first = kept.setdefault(name, tensor)
        if first.shape != tensor.shape or first.dtype != tensor.dtype:
            return Folded(tensors, {})
    counts = {(name.partition(_EXPERTS)[0], count) for name, count in found.items()}
    return Folded(kept, dict(counts)) if len(dict(counts)) == len(counts) else Folded(tensors, {})
