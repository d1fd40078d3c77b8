"""After `--quant keep`, rounding excuses nothing: a quantised weight must be exactly the source's."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Executor

from ..canonical.model import Model
from ..canonical.parts.tensor_spec import TensorSpec
from ..runtime_formats.checks import differing_blocks
from ..tensors.dtypes import F32
from ..tensors.quantized_views import is_view_of_quantized, matrix_scales, parts_of, quantized_under
from ..tensors.tensor import Tensor
from .export import Export

_WRITTEN_BY_ROUNDING = {"fp8", "fp8-block", "fp8-static", "nvfp4", "int4-group", "int8"}


def is_kept(export: Export) -> bool:
    """Without a manifest, only a scheme that no export rounds to tells."""
    if export.manifest:
        return export.is_recorded_as_kept
    found = (each.parts for each in quantized_under(export.model.tensors.values()))
    return any(parts.scheme not in _WRITTEN_BY_ROUNDING or parts.zeros for parts in found)


def kept_faults(stored: Model, expected: Model, pool: Executor) -> list[str]:
    """A matrix that an adapter or a fold changed is rounded again, and so are those that shared a scale with it."""
    specs = list(stored.config.tensors())
    changed = (spec for spec in specs if not is_view_of_quantized(expected[spec.name]))
    chosen_anew = {key for spec in changed for key in _scale_keys(spec, expected)}

    def fault(spec: TensorSpec) -> str | None:
        if chosen_anew and not chosen_anew.isdisjoint(_scale_keys(spec, expected)):
            return None
        return next(_faults(spec.name, stored[spec.name], expected[spec.name], spec.expert is None), None)

    return list(filter(None, pool.map(fault, specs)))


def _scale_keys(spec: TensorSpec, model: Model) -> set[tuple[int | None, int | None, bytes]]:
    """Matrices share a scale only within a layer and an expert."""
    return {(spec.layer, spec.expert, scale) for scale in matrix_scales(model[spec.name])}


def _faults(name: str, stored: Tensor, expected: Tensor, has_own_input: bool) -> Iterator[str]:
    """Experts may share the scale of their input."""
    if not (is_view_of_quantized(stored) and is_view_of_quantized(expected)):
        return
    ours, theirs = parts_of(stored), parts_of(expected)
    for row, _, _ in differing_blocks(stored, expected):
        yield f"{stored.label} was to be kept, but {name} differs from the source's codes and scales, after row {row}."
    if ours and theirs and ours.scheme == theirs.scheme and has_own_input:
        scales = [{scale.numpy(F32).item() for scale in parts.input_scales} for parts in (ours, theirs)]
        if scales[0] != scales[1]:
            yield f"{stored.label} was to be kept, but the scale of its input is not the source's."
