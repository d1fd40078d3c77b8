"""Rounding a folder's linear modules to a scheme."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from ....canonical.model import Model
from ....common.errors import UnsupportedError, listing
from ....common.fields import Fields
from ....families import family_for
from ....quantization.policy import Linear, answers_to, excluded_units
from ....quantization.quantized_tensor import QuantizedTensor
from ....quantization.schemes import Scheme
from ....quantization.stage import quantize
from ....runtime_formats.quantized.layouts import MODELOPT_FILE, layout_for, modelopt_side_file
from ....runtime_formats.text import json_bytes
from ....tensors.tensor import Tensor
from ...schemes import QuantOptions, kv_scales
from ..contents import Contents
from . import loadable
from .exclusions import exclusions
from .linears import find_linears, unstacked
from .trtllm_loading import serving_notes


def round_linears(contents: Contents, model: Model, scheme: Scheme, options: QuantOptions) -> None:
    """Replace the weights of the linear modules in `contents`, and declare that."""
    matrices = _to_round(contents, scheme, options.quant_exclude)
    if not matrices:
        raise UnsupportedError(f"--quant {scheme} finds no linear layer to quantise in this model. Leave --quant out.")
    contents.warnings += loadable.warnings(scheme, options)
    rounded = quantize(chain(*matrices.values()), lambda linear: scheme, model.quantization.measurements)
    modules = {name: {each.name: rounded[each.name] for each in linears} for name, linears in matrices.items()}
    scales = kv_scales(model.as_decoder()) if options.kv_cache and contents.slots else {}
    store(contents, modules, scales, bool(options.kv_cache))
    contents.notes += [*serving_notes(contents, [scheme]), *loadable.notes(scheme, contents.config)]


def _to_round(contents: Contents, scheme: Scheme, patterns: Sequence[str]) -> dict[str, list[Linear]]:
    """By the name of each weight that is rounded, the modules that it becomes."""
    found = find_linears(contents.tensors, contents.slots)
    excluded = set(excluded_units(found, patterns))
    left_out = [each for each in found if each.unit in excluded]
    if along := [each.module for each in left_out if not any(answers_to(each, pattern) for pattern in patterns)]:
        contents.notes.append(f"These stay in floats too, as consumers fuse them with excluded ones: {listing(along)}.")
    linears = [each for each in found if each.unit not in excluded]
    transposed = {each.name for each in found if contents.slots and contents.slots[each.name].is_transposed}
    if _has_names_for_experts(contents) and (not transposed or loadable.takes_transposed_experts(scheme)):
        _unstack_excluded([each for each in left_out if each.name in transposed], contents)
    else:
        loadable.refuse_stacks(scheme, linears)
    matrices = {each.name: list(unstacked(each, each.name in transposed)) for each in linears}
    misread = loadable.misread_units(scheme, list(chain(*matrices.values())), contents.config)
    if left := [each.module for each in linears if each.unit in misread]:
        contents.notes.append(f"These stay in floats, as consumers would misread them in {scheme}: {listing(left, 3)}.")
    return {each.name: matrices[each.name] for each in linears if each.unit not in misread}


def _has_names_for_experts(contents: Contents) -> bool:
    """Whether the model is also known with a module for each expert's matrix, which is what consumers load."""
    namings = family_for(Fields(contents.config, "The config")).namings if contents.slots else ()
    return any("{expert}" in name for naming in namings for name in naming.modules.values())


def _unstack_excluded(stacks: Sequence[Linear], contents: Contents) -> None:
    """transformers takes Llama 4's experts apart in any folder of compressed-tensors, even floats."""
    for stack in stacks:
        dtype = contents.dtypes.get(stack.name, stack.weight.dtype)
        modules = {each.name: each.weight.astype(dtype) for each in unstacked(stack, is_transposed=True)}
        replace_weights(contents, {stack.name: modules})


def declares_kv_cache(scheme: Scheme) -> bool:
    return scheme.algorithm is not None and scheme.activations is not None


def store(
    contents: Contents,
    modules: Mapping[str, Mapping[str, QuantizedTensor]],
    cache_scales: Mapping[int, tuple[Tensor, Tensor]],
    kv_cache: bool,
) -> None:
    """Put quantised modules in the place of the weights that they are listed under, and declare them."""
    example = next(weight for each in modules.values() for weight in each.values())
    layout = layout_for(example.scheme)
    assert layout
    floats = {name: tensor for name, tensor in contents.tensors.items() if name not in modules}
    excluded = exclusions(floats, modules, contents.config)
    packed = {
        name: dict(chain(*(layout.pack(*module).items() for module in each.items()))) for name, each in modules.items()
    }
    replace_weights(contents, packed)
    for attention, layer in _attention_modules(contents) if cache_scales else ():
        for part, scale in zip("kv", cache_scales.get(layer, ()), strict=False):
            contents.tensors |= layout.kv_scale(attention, part, scale)
    if kv_cache:
        contents.tensors |= layout.unmeasured_kv_scales(contents.tensors, excluded)
    contents.config["quantization_config"] = layout.declare(example, excluded, kv_cache)
    if example.scheme.needs_data:
        contents.files[MODELOPT_FILE] = json_bytes(modelopt_side_file(example.scheme, excluded, kv_cache))
        contents.is_for_trtllm = True
    if layout.note:
        contents.notes.append(layout.note)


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
