"""Rounding a folder's linear modules to a scheme."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ....canonical.model import Model
from ....common.errors import UnsupportedError, listing
from ....common.fields import Fields
from ....families import family_for
from ....families.naming import Slot
from ....tensors.compose import stack
from ....tensors.quantize import to_fp8_blocks
from ....tensors.quantized import Parts
from ....tensors.tensor import Tensor
from ...schemes import QuantOptions, gpu_note, kv_scales, round_fused
from ..contents import Contents
from . import caveats, layouts
from .linears import Linear, find_linears, fused_name, left_in_floats, unstacked, without_excluded


def quantize(contents: Contents, model: Model, scheme: str, options: QuantOptions) -> None:
    """Replace the weights of the linear modules in `contents`, and declare that."""
    linears, along = without_excluded(
        find_linears(contents.tensors, contents.slots, contents.config), options.quant_exclude
    )
    unstacks = _has_names_for_experts(contents)
    if scheme != "fp8-block" and not unstacks:
        linears = [each for each in linears if len(each.weight.shape) == 2]
    if not linears:
        raise UnsupportedError(f"--quant {scheme} finds no linear layer to quantise in this model. Leave --quant out.")
    if along:
        contents.notes.append(f"These stay in floats too, as consumers fuse them with excluded ones: {listing(along)}.")
    weights = {each.name for each in linears}
    floats = {name: tensor for name, tensor in contents.tensors.items() if name not in weights}
    matrices = {each.name: list(unstacked(each)) if unstacks else [each] for each in linears}
    written = [matrix for each in matrices.values() for matrix in each]
    contents.warnings += caveats.warnings(scheme, written, floats, contents, options)
    contents.notes += [gpu_note(scheme, "hf"), *caveats.notes(scheme, contents.config)]

    rounded = dict(_in_blocks(written) if scheme == "fp8-block" else _in_fused_sets(written, model, scheme))
    replace_weights(contents, {name: _stored(each, rounded) for name, each in matrices.items()})
    if options.kv_cache and contents.slots:
        contents.tensors |= kv_cache_tensors(contents.slots, kv_scales(model))
    layouts.declare(contents, rounded[written[0].name], left_in_floats(floats), bool(options.kv_cache))


def _has_names_for_experts(contents: Contents) -> bool:
    """Whether the model is also known with a module for each expert's matrix, which is what consumers load."""
    namings = family_for(Fields(contents.config, "The config")).namings if contents.slots else ()
    return any("{expert}" in name for naming in namings for name in naming.modules.values())


def _stored(matrices: Sequence[Linear], rounded: Mapping[str, Parts]) -> dict[str, Tensor]:
    return {name: part for each in matrices for name, part in layouts.stored(each.name, rounded[each.name]).items()}


def _in_blocks(linears: Sequence[Linear]) -> Iterator[tuple[str, Parts]]:
    for name, weight, _ in linears:
        if len(weight.shape) == 2:
            yield name, to_fp8_blocks(weight)
            continue
        experts = [to_fp8_blocks(weight[index]) for index in range(weight.shape[0])]
        codes, scales = stack([each.codes for each in experts]), stack([each.scales for each in experts])
        yield name, replace(experts[0], codes=codes, scales=scales)


def _in_fused_sets(linears: Sequence[Linear], model: Model, scheme: str) -> Iterator[tuple[str, Parts]]:
    """Consumers demand one scale for fused matrices in NVFP4. In FP8 each has its own, as ModelOpt writes it."""
    sets = defaultdict(list)
    for linear in linears:
        sets[fused_name(linear.name) if scheme == "nvfp4" else linear.name].append(linear)
    for fused in sets.values():
        inputs = [spec.name for linear in fused for spec in linear.specs]
        yield from round_fused(scheme, {linear.name: linear.weight for linear in fused}, inputs, model).items()


def replace_weights(contents: Contents, stored: Mapping[str, Mapping[str, Tensor]]) -> None:
    """Put the tensors that stand for each weight in its place, so that they lie in one shard if they can."""
    replaced = (stored.get(name, {name: tensor}) for name, tensor in contents.tensors.items())
    contents.tensors = {name: tensor for each in replaced for name, tensor in each.items()}
    contents.dtypes = {name: dtype for name, dtype in contents.dtypes.items() if name not in stored}


def kv_cache_tensors(slots: Mapping[str, Slot], scales: Mapping[int, tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    """ModelOpt puts them on k_proj and v_proj, even where those are fused into one module."""
    tensors = {}
    for name, slot in slots.items():
        for spec in slot.specs:
            if spec.role == "key" and spec.is_layer_matrix and spec.layer is not None and spec.layer in scales:
                attention = name.rsplit(".", 2)[0]
                for part, scale in zip("kv", scales[spec.layer], strict=True):
                    tensors[f"{attention}.{part}_proj.{part}_scale"] = scale.reshape()
    return tensors
