"""What a scheme says of its tensors in the headers of their files, as all of torchao's do."""

from __future__ import annotations

import json
import re

from ....canonical.model import DecoderModel, Model
from ....runtime_formats.quantized.module_names import HOLDER, cut_holder
from ....runtime_formats.safetensors import read_safetensors
from .choice import quantized_checkpoint

_LISTED = "tensor_names"
"""torchao's list, in JSON, of the tensors that the header describes."""


def header_metadata(model: Model) -> dict[str, str]:
    """That of all the source's files, if it is quantised and known by name only: its consumer may need any of it."""
    checkpoint = quantized_checkpoint(model)
    if checkpoint is None or model.folder is None or isinstance(model, DecoderModel):
        return {}
    metadata: dict[str, str] = {}
    lists = set()
    for name in checkpoint.weight_files:
        if name.endswith(".safetensors"):
            metadata |= read_safetensors(model.folder / name).metadata
            lists.add(metadata.get(_LISTED, "[]"))
    if len(lists) > 1:
        metadata[_LISTED] = json.dumps(sorted({name for each in lists for name in _names_in(each)}))
    if checkpoint.is_wrapper:
        return metadata
    return {cut_holder(key, HOLDER): cut_holder(value, HOLDER) for key, value in metadata.items()}


def _names_in(listed: str) -> list[str]:
    return re.findall(r'"([^"]+)"', listed)
