"""`--quant keep` in the source's own layout: what it takes beyond copying the tensors."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import chain
from typing import Any

from ....canonical.checkpoint import Checkpoint
from ....canonical.model import DecoderModel, Model
from ....common.coded import Coded
from ....common.errors import UnsupportedError, listing
from ....quantization.policy import Linear
from ....quantization.stage import quantize
from ....runtime_formats.quantized import DECLARING_KEYS
from ....runtime_formats.quantized.declaration import SIDE_FILES
from ....runtime_formats.quantized.module import Module, Stored
from ....runtime_formats.quantized.module_names import HOLDER, cut_holder, without_holder
from ....runtime_formats.safetensors import read_safetensors
from ....runtime_formats.text import json_bytes, read_json
from ....tensors.tensor import Tensor
from ..contents import Contents
from .choice import INSTEAD, decoded
from .linears import fused_name
from .storing import replace_weights

_LISTED = "tensor_names"
"""torchao's list, in JSON, of the tensors that a header describes."""


def restore_codes(base: Checkpoint, contents: Contents, model: Model) -> None:
    """For a model with an adapter merged, or with other names than its quantised `base`.

    Copies the modules that are unchanged, and rounds the others into the form that they had.
    """
    found = decoded(base, model.folder)
    is_text_alone = base.is_wrapper and "text_config" not in contents.config
    left_out = set(base.reading.left_out) if base.reading and is_text_alone else set()

    def renamed(text: str) -> str:
        return cut_holder(text, HOLDER) if is_text_alone else text

    stored = {name: tensor for name, tensor in base.tensors.items() if name not in found.plain and name not in left_out}
    modules = {name: module for name, module in found.modules.items() if renamed(name) in contents.tensors}
    stems = {name.removesuffix(".weight") for name in left_out} | {name.rpartition(".")[0] for name in left_out}
    if lost := [name for name in found.modules if name not in modules and name.removesuffix(".weight") not in stems]:
        raise UnsupportedError(f"The changed model is written under other names than {listing(lost, 2)}. {INSTEAD}")
    weights = {
        name: _as_stored(contents.tensors[renamed(name)], contents, renamed(name), modules[name]) for name in modules
    }
    changed = _rounded_again(modules, weights)
    for tensors in changed.values():
        stored |= tensors
    replace_weights(contents, {renamed(name): {} for name in modules})
    contents.tensors |= {renamed(name): tensor for name, tensor in stored.items()}
    _declare_as(base, contents, model, is_text_alone)
    if changed:
        calibrated = " Its activation scales were calibrated without the adapter." if found.run_time_scales else ""
        contents.warnings.append(
            Coded(
                "requantised",
                f"The adapter is merged into dequantised weights, and {len(changed)} matrices are rounded "
                f"again to the base's scheme, which blurs a small change.{calibrated} --quant none keeps all of it.",
            )
        )


def _as_stored(weight: Tensor, contents: Contents, name: str, module: Module) -> Tensor:
    slot = (contents.slots or {}).get(name)
    weight = weight.T if module.is_out_by_in and slot and slot.is_transposed else weight
    if weight.shape != module.weight.shape:
        raise UnsupportedError(f"The adapter resizes {name}, which is quantised. {INSTEAD}")
    return weight


def _rounded_again(modules: Mapping[str, Module], weights: Mapping[str, Tensor]) -> dict[str, Stored]:
    """The stored tensors of each module that does not stay as it is."""
    linears, forms = defaultdict(list), {}
    for name, module in modules.items():
        for index, matrix in enumerate(module.matrices(weights[name])):
            linears[name].append(Linear(f"{name}[{index}]", matrix, fusion_key=fused_name(name)))
            forms[f"{name}[{index}]"] = module.form
    rounded = quantize(chain(*linears.values()), lambda linear: forms[linear.name])
    return {
        name: modules[name].pack(*(rounded[each.name] for each in matrices))
        for name, matrices in linears.items()
        if matrices[0].name in rounded
    }


def _declare_as(base: Checkpoint, contents: Contents, model: Model, is_text_alone: bool) -> None:
    def renamed(declaration: Any) -> Any:
        return without_holder(declaration, HOLDER, contents.tensors) if is_text_alone else declaration

    inner = base.config.get("text_config") or {}
    for section, target in (
        (inner, contents.config.get("text_config", contents.config)),
        (base.config, contents.config),
    ):
        target |= {key: renamed(section[key]) for key in DECLARING_KEYS if key in section}
    for name in SIDE_FILES:
        if model.folder and (model.folder / name).is_file():
            contents.files[name] = json_bytes(renamed(read_json(model.folder / name)))


def header_metadata(model: Model, checkpoint: Checkpoint) -> dict[str, str]:
    """That of all the source's files, if it is known by name only. Schemes such as torchao's need it."""
    if model.folder is None or isinstance(model, DecoderModel):
        return {}
    metadata: dict[str, str] = {}
    lists = set()
    for name in checkpoint.weight_files:
        if name.endswith(".safetensors"):
            metadata |= read_safetensors(model.folder / name).metadata
            lists.add(metadata.get(_LISTED, "[]"))
    if len(lists) > 1:
        metadata[_LISTED] = json.dumps(sorted({name for each in lists for name in re.findall(r'"([^"]+)"', each)}))
    if checkpoint.is_wrapper:
        return metadata
    return {cut_holder(key, HOLDER): cut_holder(value, HOLDER) for key, value in metadata.items()}
