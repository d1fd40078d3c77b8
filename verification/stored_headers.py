"""torchao describes its tensors in the headers of their files, without which transformers cannot load them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress

from ..canonical.model import Model
from ..common.errors import listing
from ..runtime_formats.checks import AGAIN
from ..runtime_formats.quantized.module_names import HOLDER, cut_holder
from ..runtime_formats.safetensors import read_safetensors
from .export import Export

_LISTED = "tensor_names"


def header_faults(export: Export, source: Model | None) -> Iterator[str]:
    """Every file of the export must say all that the source's files do."""
    ours = export.model.checkpoint
    declared = ours and ours.config.get("quantization_config")
    if not (ours and source and isinstance(declared, dict) and declared.get("quant_method") == "torchao"):
        return
    wanted = {fact for _, facts in _headers(source) for fact in facts}
    if not ours.is_wrapper:
        wanted = {(cut_holder(key, HOLDER), cut_holder(value, HOLDER)) for key, value in wanted}
    for name, facts in _headers(export.model):
        if lacking := sorted({key for key, _ in wanted - facts}):
            yield f"The header of {export.location / name} differs from the source's in {listing(lacking)}. {AGAIN}"


def _headers(model: Model) -> Iterator[tuple[str, set[tuple[str, str]]]]:
    """For each file, its keys with their values. Each name in the list of tensors counts as a value of its own."""
    for name in model.checkpoint.weight_files if model.checkpoint and model.folder else ():
        if model.folder and name.endswith(".safetensors"):
            metadata = dict(read_safetensors(model.folder / name).metadata)
            metadata.pop("format", None)
            listed = []
            with suppress(KeyError, ValueError, TypeError):
                listed = [(_LISTED, str(each)) for each in json.loads(metadata[_LISTED])]
                del metadata[_LISTED]
            yield name, {*metadata.items(), *listed}
