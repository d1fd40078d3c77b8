"""Two checkpoints that store their weights in different ways, brought into one form so that names can be compared."""

from __future__ import annotations

from dataclasses import replace

from ..canonical.checkpoint import Checkpoint
from ..canonical.model import Model
from ..common.fields import Fields
from ..runtime_formats.manifest import read_manifest
from ..runtime_formats.quantized import decode, is_quantized, undeclared
from ..runtime_formats.quantized.declaration import SIDE_FILES
from .export import Export


def comparable(export: Export, source: Model) -> tuple[Checkpoint | None, Model]:
    """The export's checkpoint and the source. Unless codes were to be copied, both then read as floats."""
    ours, theirs = export.model.checkpoint, source.as_stored
    if ours is None or theirs is None or not (is_quantized(ours.tensors) or is_quantized(theirs.tensors)):
        return ours, source
    manifest = read_manifest(export.location)
    is_copy = manifest.job.options.get("quant") == "keep" if manifest else _look_alike(ours, theirs)
    if is_copy and is_quantized(theirs.tensors):
        return ours, source
    return _as_floats(ours, export.model), replace(source, checkpoint=_as_floats(theirs, source))


def _look_alike(ours: Checkpoint, theirs: Checkpoint) -> bool:
    declared = ours.config.get("quantization_config")
    is_same_scheme = declared is not None and declared == theirs.config.get("quantization_config")
    return is_same_scheme or ours.tensors.keys() == theirs.tensors.keys()


def _as_floats(checkpoint: Checkpoint, model: Model) -> Checkpoint:
    found = decode(checkpoint.tensors, Fields(checkpoint.config, "The config"), model.folder, checkpoint.where)
    files = (*checkpoint.weight_files, *SIDE_FILES)
    return replace(checkpoint, config=undeclared(checkpoint.config), tensors=found.floats, weight_files=files)
