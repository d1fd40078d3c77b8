"""Two checkpoints that store their weights in different ways, brought into one form so that names can be compared."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from ..canonical.checkpoint import Checkpoint
from ..canonical.model import ByNameModel, Model
from ..exporters.hf.quant.choice import with_floats
from ..runtime_formats.quantized import is_quantized
from ..tensors.compose import split
from ..tensors.tensor import Tensor
from .export import Export


def comparable(export: Export, source: Model) -> tuple[Checkpoint | None, Model]:
    """The export's checkpoint and the source. Unless codes were to be copied, both then read as floats."""
    ours, theirs = export.model.checkpoint, source.as_stored
    if ours is None or theirs is None or not (is_quantized(ours.tensors) or is_quantized(theirs.tensors)):
        return ours, source
    is_copy = _is_recorded_as_copy(export, ours, theirs) if export.manifest else _look_alike(ours, theirs)
    if is_copy and is_quantized(theirs.tensors):
        return ours, source
    ours, source = with_floats(export.model, ours).checkpoint, with_floats(source, theirs)
    if ours and source.checkpoint and isinstance(source, ByNameModel):
        tensors = _as_modules(source.checkpoint.tensors, ours.tensors)
        source = replace(source, tensors=tensors, checkpoint=replace(source.checkpoint, tensors=tensors))
    return ours, source


def _as_modules(theirs: Mapping[str, Tensor], ours: Collection[str]) -> dict[str, Tensor]:
    """The source's tensors, with each stack of experts taken apart if the export has a module for each matrix."""
    tensors = dict(theirs)
    for name in [name for name in theirs if name.endswith(".experts.gate_up_proj")]:
        module = name.removesuffix(".gate_up_proj")
        if f"{module}.0.up_proj.weight" not in ours:
            continue
        gate_and_up, down = tensors.pop(name), tensors.pop(f"{module}.down_proj")
        is_transposed = gate_and_up.shape[-1] == 2 * down.shape[1]
        for expert in range(down.shape[0]):
            first, last = (each[expert].T if is_transposed else each[expert] for each in (gate_and_up, down))
            for part, matrix in zip(("gate", "up", "down"), (*split(first, 2), last), strict=True):
                tensors[f"{module}.{expert}.{part}_proj.weight"] = matrix
    return tensors


def _is_recorded_as_copy(export: Export, ours: Checkpoint, theirs: Checkpoint) -> bool:
    """For an engine, kept codes may have moved to another layout."""
    may_have_moved = export.manifest is not None and export.manifest.job.options.get("engine")
    is_same_declaration = ours.config.get("quantization_config") == theirs.config.get("quantization_config")
    return export.is_recorded_as_kept and (is_same_declaration or not may_have_moved)


def _look_alike(ours: Checkpoint, theirs: Checkpoint) -> bool:
    declared = ours.config.get("quantization_config")
    is_same_scheme = declared is not None and declared == theirs.config.get("quantization_config")
    return is_same_scheme or ours.tensors.keys() == theirs.tensors.keys()
