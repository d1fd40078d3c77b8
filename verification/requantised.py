"""Two checkpoints that store their weights in different ways, brought into one form so that names can be compared."""

from __future__ import annotations

from ..canonical.checkpoint import Checkpoint
from ..canonical.model import Model
from ..exporters.hf.quant.choice import with_floats
from ..runtime_formats.quantized import is_quantized
from .export import Export


def comparable(export: Export, source: Model) -> tuple[Checkpoint | None, Model]:
    """The export's checkpoint and the source. Unless codes were to be copied, both then read as floats."""
    ours, theirs = export.model.checkpoint, source.as_stored
    if ours is None or theirs is None or not (is_quantized(ours.tensors) or is_quantized(theirs.tensors)):
        return ours, source
    is_copy = _is_recorded_as_copy(export, ours, theirs) if export.manifest else _look_alike(ours, theirs)
    if is_copy and is_quantized(theirs.tensors):
        return ours, source
    return with_floats(export.model, ours).checkpoint, with_floats(source, theirs)


def _is_recorded_as_copy(export: Export, ours: Checkpoint, theirs: Checkpoint) -> bool:
    """For an engine, kept codes may have moved to another layout."""
    may_have_moved = export.manifest is not None and export.manifest.job.options.get("engine")
    is_same_declaration = ours.config.get("quantization_config") == theirs.config.get("quantization_config")
    return export.is_recorded_as_kept and (is_same_declaration or not may_have_moved)


def _look_alike(ours: Checkpoint, theirs: Checkpoint) -> bool:
    declared = ours.config.get("quantization_config")
    is_same_scheme = declared is not None and declared == theirs.config.get("quantization_config")
    return is_same_scheme or ours.tensors.keys() == theirs.tensors.keys()
