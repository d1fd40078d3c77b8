"""Rounding a folder's linear modules to a scheme."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from ....canonical.model import Model
from ....common.errors import UnsupportedError, listing
from ....common.fields import Fields
from ....families import family_for
from ....tensors.quantize import to_fp8_blocks
from ....tensors.quantized import Parts
from ....tensors.tensor import Tensor
from ...schemes import QuantOptions, kv_scales, round_fused
from ..contents import Contents
from . import layouts, loadable
from .exclusions import exclusions, without_excluded
from .linears import Linear, find_linears, fused_name, unit_of, unstacked
from .trtllm_loading import serving_notes


def quantize(contents: Contents, model: Model, scheme: str, options: QuantOptions) -> None:
    """Replace the weights of the linear modules in `contents`, and declare that."""
    found = find_linears(contents.tensors, contents.slots)
    linears, along = without_excluded(found, options.quant_exclude)
    if along:
        contents.notes.append(f"These stay in floats too, as consumers fuse them with excluded ones: {listing(along)}.")
    if _has_names_for_experts(contents) and loadable.takes_experts_apart(scheme, found):
        _unstack_excluded([each for each in found if each.is_transposed and each not in linears], contents)
    else:
        loadable.refuse_stacks(scheme, linears)
    matrices = {each.name: list(unstacked(each)) for each in linears}
    misread = loadable.misread_units(scheme, list(chain(*matrices.values())), contents.config)
    if left := [each.module for each in linears if unit_of(each.name) in misread]:
        contents.notes.append(f"These stay in floats, as consumers would misread them in {scheme}: {listing(left, 3)}.")
    matrices = {name: each for name, each in matrices.items() if unit_of(name) not in misread}
    if not matrices:
        raise UnsupportedError(f"--quant {scheme} finds no linear layer to quantise in this model. Leave --quant out.")
    floats = {name: tensor for name, tensor in contents.tensors.items() if name not in matrices}
    written = list(chain(*matrices.values()))
    contents.warnings += loadable.warnings(scheme, options)

    rounded = dict(_rounded(written, model, scheme))
    replace_weights(contents, {name: _stored(each, rounded) for name, each in matrices.items()})
    if options.kv_cache and contents.slots:
        contents.tensors |= layouts.kv_cache_tensors(scheme, contents.slots, kv_scales(model))
    excluded = exclusions(floats, matrices, contents.config)
    layouts.declare(contents, rounded[written[0].name], excluded, bool(options.kv_cache))
    contents.notes += [*serving_notes(contents, [scheme]), *loadable.notes(scheme, contents.config)]


def _has_names_for_experts(contents: Contents) -> bool:
    """Whether the model is also known with a module for each expert's matrix, which is what consumers load."""
    namings = family_for(Fields(contents.config, "The config")).namings if contents.slots else ()
    return any("{expert}" in name for naming in namings for name in naming.modules.values())


def _unstack_excluded(stacks: Sequence[Linear], contents: Contents) -> None:
    """transformers takes Llama 4's experts apart in any folder of compressed-tensors, even floats."""
    for stack in stacks:
        dtype = contents.dtypes.get(stack.name, stack.weight.dtype)
        replace_weights(contents, {stack.name: {each.name: each.weight.astype(dtype) for each in unstacked(stack)}})


def _stored(matrices: Sequence[Linear], rounded: Mapping[str, Parts]) -> dict[str, Tensor]:
    return {name: part for each in matrices for name, part in layouts.stored(each.name, rounded[each.name]).items()}


def _rounded(linears: Sequence[Linear], model: Model, scheme: str) -> Iterator[tuple[str, Parts]]:
    """Fused matrices share a scale that covers a whole matrix, or consumers would round them a second time."""
    if scheme == "fp8-block":
        yield from ((each.name, to_fp8_blocks(each.weight)) for each in linears)
        return
    sets = defaultdict(list)
    for linear in linears:
        sets[fused_name(linear.name)].append(linear)
    for fused in sets.values():
        inputs = [spec.name for linear in fused for spec in linear.specs]
        yield from round_fused(scheme, {linear.name: linear.weight for linear in fused}, inputs, model).items()


def replace_weights(contents: Contents, stored: Mapping[str, Mapping[str, Tensor]]) -> None:
    """Put the tensors that stand for each weight in its place, so that they lie in one shard if they can."""
    replaced = (stored.get(name, {name: tensor}) for name, tensor in contents.tensors.items())
    contents.tensors = {name: tensor for each in replaced for name, tensor in each.items()}
    contents.dtypes = {name: dtype for name, dtype in contents.dtypes.items() if name not in stored}
