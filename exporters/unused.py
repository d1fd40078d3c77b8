"""The check that an export leaves out no tensor of its model."""

from __future__ import annotations

from itertools import chain

from ..canonical.model import Model
from ..common.errors import UnsupportedError, listing
from ..quantization.quantized_tensor import quantized_under
from ..quantization.views import is_view_of_quantized
from ..runtime_formats.plan import Plan
from ..tensors.reading import ancestry
from ..tensors.tensor import Cast, Tensor, Transposed


def refuse_unused(model: Model, plan: Plan, target: str) -> None:
    """Every tensor of the model must be among those that the plan's bytes come from."""
    written = (each for file in plan.files for each in file.segments if isinstance(each, Tensor))
    uncast = (each.parent if isinstance(each, Cast) else each for each in written)  # It halves what is remembered.
    reached = set(ancestry(chain(uncast, plan.read_early)))

    def is_used(tensor: Tensor) -> bool:
        """Transposing a transposed tensor gives its parent, and so passes it by. Casts were passed by above."""
        is_passed_by = isinstance(tensor, Transposed | Cast) and tensor.parent in reached
        return tensor in reached or is_passed_by or is_kept(tensor)

    def is_kept(tensor: Tensor) -> bool:
        """A plan that copies a quantised weight takes its stored codes, and passes the floats by."""
        if not is_view_of_quantized(tensor):
            return False
        codes = (each.codes for each in quantized_under([tensor]))
        return all(each in reached for each in ancestry(codes) if each.label and not each.parents)

    stored = model.as_stored
    if stored and all(map(is_used, stored.tensors.values())):  # It was written by name, and not through its family.
        return
    if unused := [name for name, tensor in model.tensors.items() if not is_used(tensor)]:
        raise UnsupportedError(
            f"{target} has no place for {listing(unused)}, and would compute another model without. "
            "Choose another target: `weightcast inspect` gives the verdict of each."
        )
