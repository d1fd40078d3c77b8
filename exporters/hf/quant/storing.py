"""Putting quantised modules into a folder, in a layout."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ....common.errors import InputError
from ....quantization.quantized_tensor import QuantizedTensor
from ....runtime_formats.quantized.form import MODELOPT_FILE
from ....runtime_formats.quantized.layouts import Layout
from ....runtime_formats.quantized.module import Stored
from ....runtime_formats.text import json_bytes
from ....tensors.tensor import Tensor
from ..contents import Contents
from .exclusions import exclusions
from .linears import is_in_a_stack


def store(
    contents: Contents,
    layout: Layout,
    modules: Mapping[str, Mapping[str, QuantizedTensor]],
    cache_scales: Mapping[int, tuple[Tensor, Tensor]],
    kv_cache: bool,
) -> None:
    """Put quantised modules in the place of the weights that they are listed under, and declare them."""
    if kv_cache and not layout.declares_kv_cache:
        raise InputError("A folder in this layout cannot declare its kv cache. Leave --kv-cache out.")
    example = next(weight for each in modules.values() for weight in each.values())
    floats = {name: tensor for name, tensor in contents.tensors.items() if name not in modules}
    excluded = exclusions(floats, modules, contents.config)
    replace_weights(contents, {name: _packed(layout, name, each) for name, each in modules.items()})
    for attention, layer in _attention_modules(contents) if cache_scales else ():
        for part, scale in zip("kv", cache_scales.get(layer, ()), strict=False):
            contents.tensors |= layout.kv_scale(attention, part, scale)
    if kv_cache:
        contents.tensors |= layout.unmeasured_kv_scales(contents.tensors, excluded)
    contents.config["quantization_config"] = layout.declare(example, excluded, kv_cache)
    if side := layout.side_file(example, excluded, kv_cache):
        contents.files[MODELOPT_FILE] = json_bytes(side)


def _packed(layout: Layout, name: str, matrices: Mapping[str, QuantizedTensor]) -> Stored:
    """The tensors that stand for the weight `name`, which was taken apart into `matrices`."""
    if is_in_a_stack(next(iter(matrices))):
        return layout.pack_stack(name, list(matrices.values()))
    return {key: tensor for module in matrices.items() for key, tensor in layout.pack(*module).items()}


def _attention_modules(contents: Contents) -> Iterator[tuple[str, int]]:
    """The name and the layer of each that computes keys."""
    for name, slot in (contents.slots or {}).items():
        for spec in slot.specs:
            if spec.role == "key" and spec.is_layer_matrix and spec.layer is not None:
                yield name.rsplit(".", 2)[0], spec.layer


def replace_weights(contents: Contents, stored: Mapping[str, Mapping[str, Tensor]]) -> None:
    """Put the tensors that stand for each weight in its place, so that they lie in one shard if they can."""
    replaced = (stored.get(name, {name: tensor}) for name, tensor in contents.tensors.items())
    contents.tensors = {name: tensor for each in replaced for name, tensor in each.items()}
    contents.dtypes = {name: dtype for name, dtype in contents.dtypes.items() if name not in stored}
