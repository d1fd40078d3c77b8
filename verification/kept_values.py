"""After `--quant keep`, rounding excuses nothing: a quantised weight must be exactly the source's."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Executor

from ..canonical.model import DecoderModel
from ..canonical.parts.tensor_spec import TensorSpec
from ..quantization.packing.ggml import type_name
from ..quantization.quantized_tensor import quantized_under
from ..quantization.stage import shared_scales
from ..quantization.views import as_quantized, is_view_of_quantized
from ..runtime_formats.checks import differing_blocks
from ..tensors.dtypes import F32
from ..tensors.tensor import Tensor
from .export import Export


def is_kept(export: Export) -> bool:
    """Without a manifest, only a scheme that no export rounds to tells. Any of ggml's types may be rounded to."""
    if export.manifest:
        return export.is_recorded_as_kept
    found = (each for each in quantized_under(export.model.tensors.values()) if not type_name(each))
    return any(not each.scheme.targets or (each.zeros and each.scheme.weights.zeros is None) for each in found)


def kept_faults(stored: DecoderModel, expected: DecoderModel, pool: Executor) -> list[str]:
    """A matrix that an adapter or a fold changed is rounded again, and so are those that shared a scale with it."""
    specs = list(stored.config.tensors())
    changed = (spec for spec in specs if not is_view_of_quantized(expected[spec.name]))
    chosen_anew = {key for spec in changed for key in _scale_keys(spec, expected)}

    def fault(spec: TensorSpec) -> str | None:
        if chosen_anew and not chosen_anew.isdisjoint(_scale_keys(spec, expected)):
            return None
        return next(_faults(spec.name, stored[spec.name], expected[spec.name], spec.expert is None), None)

    return list(filter(None, pool.map(fault, specs)))


def _scale_keys(spec: TensorSpec, model: DecoderModel) -> set[tuple[int | None, int | None, bytes]]:
    """Matrices share a scale only within a layer and an expert."""
    return {(spec.layer, spec.expert, scale) for scale in shared_scales(model[spec.name])}


def _faults(name: str, stored: Tensor, expected: Tensor, has_own_input: bool) -> Iterator[str]:
    """Experts may share the scale of their input."""
    if not (is_view_of_quantized(stored) and is_view_of_quantized(expected)):
        return
    ours, theirs = as_quantized(stored), as_quantized(expected)
    blocks = differing_blocks(stored, expected)
    for row in (row for row, first, second in blocks if (first != second).any()):  # ggml's FP4 has no negative zero.
        yield f"{stored.label} was to be kept, but {name} differs from the source's codes and scales, after row {row}."
    if ours and theirs and ours.scheme.activations == theirs.scheme.activations and has_own_input:
        scales = [{scale.numpy(F32).item() for scale in each.input_scales} for each in (ours, theirs)]
        if scales[0] != scales[1]:
            yield f"{stored.label} was to be kept, but the scale of its input is not the source's."
