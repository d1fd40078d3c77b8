"""What the readers of our own targets share: they accept nothing that a real loader would pass over in silence."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ...canonical.parts.tensor_spec import Shape
from ...common.errors import InputError, listing
from ...runtime_formats.checks import AGAIN
from ...tensors.dtypes import DType, name_of
from ...tensors.tensor import Tensor


class Inventory:
    """The tensors of a file, each of which must be claimed once, with the right shape and dtype."""

    def __init__(self, tensors: Mapping[str, Tensor], origin: str) -> None:
        self._left, self.origin = dict(tensors), origin

    def peek(self, name: str) -> Tensor | None:
        return self._left.get(name)

    def claim(self, name: str, shape: Shape, dtypes: Collection[DType]) -> Tensor:
        if name not in self._left:
            raise InputError(f"{self.origin} lacks the tensor {name}, which its config calls for. {AGAIN}")
        tensor = self._left.pop(name)
        if tensor.shape != shape:
            raise InputError(
                f"{tensor.label} has shape {list(tensor.shape)}, but the config implies {list(shape)}. {AGAIN}"
            )
        if tensor.dtype not in dtypes:
            wanted = " or ".join(sorted(map(name_of, dtypes)))
            raise InputError(f"{tensor.label} is {name_of(tensor.dtype)}, but must be {wanted}. {AGAIN}")
        return tensor

    def finish(self) -> None:
        if self._left:
            raise InputError(
                f"{self.origin} holds tensors that its config has no place for, and that would be lost: "
                f"{listing(self._left)}. Correct the config, or export the model again."
            )
