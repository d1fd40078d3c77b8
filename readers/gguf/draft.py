"""The block after a model's last, with which llama.cpp drafts tokens."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ...canonical.draft import draft_config
from ...canonical.model import DecoderModel, DraftLayer
from ...families.naming import Naming
from ...runtime_formats.gguf.layout import draft_name, stem_of
from ...tensors.tensor import Tensor
from .file import ModelFile
from .names import in_slot_shapes

_WITH_A_DRAFT = ("qwen35", "qwen35moe", "qwen3next", "glm4moe", "deepseek2", "deepseek32", "glm-dsa")
_JOINT = ("eh_proj", "enorm", "hnorm")


def tensors_beside(file: ModelFile) -> Mapping[str, Tensor]:
    """Those of a draft layer's own file, if one lies beside the model's."""
    beside = file.location.parent / draft_name(stem_of(file.location.name))
    return ModelFile(beside).tensors if file.architecture in _WITH_A_DRAFT and beside.is_file() else {}


def read_draft(tensors: Mapping[str, Tensor], model: DecoderModel, naming: Naming) -> DraftLayer | None:
    """None unless `tensors` hold exactly one such block, in a known form."""
    block, config, size = len(model.config.layers), model.config, model.config.hidden_size
    prefix = f"blk.{block}."
    joint = [tensors.get(f"{prefix}nextn.{name}.weight") for name in _JOINT]
    projection, embedding_norm, hidden_norm = joint
    if not (projection and embedding_norm and hidden_norm) or f"blk.{block + 1}.nextn.enorm.weight" in tensors:
        return None
    config = draft_config(config)
    slots = replace(naming, first_layer=block).slots(config)
    layer = {name: slots[name] for name in slots if name.startswith(prefix)}
    stored = in_slot_shapes(tensors, layer, [block])
    final_norm = stored.get(f"{prefix}nextn.shared_head_norm.weight", model["final_norm.weight"])
    shapes = [each.shape for each in (projection, embedding_norm, hidden_norm, final_norm)]
    if shapes != [(size, 2 * size), (size,), (size,), (size,)]:
        return None
    if any(name not in stored or stored[name].shape != slot.shape for name, slot in layer.items()):
        return None
    own = {name: each for name, each in model.tensors.items() if not name.startswith("layers.")}
    own["final_norm.weight"] = final_norm
    for name, slot in layer.items():
        own |= slot.read(stored[name])
    return DraftLayer(DecoderModel(own, "gguf", config=config), projection, embedding_norm, hidden_norm)
