"""Rounding a folder's linear modules to a scheme."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain

from ....canonical.model import Model
from ....common.errors import UnsupportedError, listing
from ....quantization.policy import Linear, answers_to, excluded_units
from ....quantization.schemes import Scheme
from ....quantization.stage import quantize
from ....runtime_formats.quantized.layouts import CompressedTensors, Layout
from ....tensors.dtypes import DType
from ...schemes import kv_scales
from ..contents import Contents
from ..options import HfOptions
from .arrangement import Arrangement, arrange
from .kinds import experts_stored, kinds_of
from .linears import experts_in, experts_module, find_linears, is_in_a_stack, is_transposed_stack, unstacked
from .storing import replace_weights, store


def round_linears(contents: Contents, model: Model, scheme: Scheme, options: HfOptions, dtype: DType) -> None:
    """Replace the weights of the linear modules in `contents`, and declare that. `dtype` is the folder's."""
    linears, left_out = without_excluded(contents, options.quant_exclude)
    if not linears:
        raise UnsupportedError(f"--quant {scheme} finds no linear layer to quantise in this model. Leave --quant out.")
    kinds = kinds_of(contents.config, contents.tensors)
    experts = experts_stored((each.name for each in linears), (each.name for each in left_out))
    arranged = arrange(scheme.name, options.engine, kinds, experts)
    layout = arranged.layout
    if layout.holds_only_experts:
        linears = _experts_alone(linears, left_out)
    matrices = {each.name: _matrices(each, contents, layout) for each in linears}
    shapes = Counter((each.weight.rows, each.weight.columns) for each in chain(*matrices.values()))
    scheme = arranged.fitted(scheme, shapes, dtype)
    matrices = _loadable(matrices, arranged, scheme, contents)
    if isinstance(layout, CompressedTensors) and "llama4" in kinds:
        floats = [each for each in (*linears, *left_out) if each.name not in matrices]
        _unstack_floats([each for each in floats if is_in_a_stack(each.name)], contents)
    rounded = quantize(
        chain(*matrices.values()), lambda linear: scheme, model.quantization.measurements, options.method
    )
    modules = {name: {each.name: rounded[each.name] for each in linears} for name, linears in matrices.items()}
    scales = kv_scales(model.as_decoder()) if options.kv_cache and contents.slots else {}
    store(contents, layout, modules, scales, bool(options.kv_cache))


def without_excluded(contents: Contents, patterns: Sequence[str]) -> tuple[list[Linear], list[Linear]]:
    """The linears that --quant-exclude leaves to be rounded, and the others."""
    found = find_linears(contents.tensors, contents.slots)
    excluded = set(excluded_units(found, patterns))
    left_out = [each for each in found if each.unit in excluded]
    if along := [each.module for each in left_out if not any(answers_to(each, pattern) for pattern in patterns)]:
        contents.notes.append(f"These stay in floats too, as consumers fuse them with excluded ones: {listing(along)}.")
    return [each for each in found if each.unit not in excluded], left_out


def _experts_alone(linears: Sequence[Linear], left_out: Sequence[Linear]) -> list[Linear]:
    if some := [each.unit for each in left_out if experts_module(each.name)]:
        raise UnsupportedError(
            f"Engines load these experts quantised in every layer or in none. Do not exclude {listing(some, 1)}."
        )
    return [each for each in linears if experts_module(each.name)]


def _matrices(linear: Linear, contents: Contents, layout: Layout) -> list[Linear]:
    """What is rounded for one stored weight: itself, or the matrices of a stack."""
    if not is_in_a_stack(linear.name):
        return [linear]
    if contents.slots:
        is_transposed = contents.slots[linear.name].is_transposed
        if is_transposed and layout.keeps_transposed_stacks:
            return experts_in(linear, is_transposed)
    else:
        is_transposed = is_transposed_stack(linear.name, contents.tensors)
    return unstacked(linear, is_transposed)


def _loadable(
    matrices: Mapping[str, list[Linear]], arranged: Arrangement, scheme: Scheme, contents: Contents
) -> dict[str, list[Linear]]:
    """The `matrices` without the units that an engine needs in floats."""
    ends, floats = arranged.floats, set()
    for each in chain(*matrices.values()):
        if each.module.endswith(ends) or not arranged.fits((each.weight.rows, each.weight.columns), scheme.weights):
            floats.add(each.unit)
    if left := [name.removesuffix(".weight") for name, linears in matrices.items() if linears[0].unit in floats]:
        contents.notes.append(f"These stay in floats, as engines would not load them in {scheme}: {listing(left, 3)}.")
    if len(left) == len(matrices):
        raise UnsupportedError(f"Engines load none of these in {scheme}: {listing(left, 2)}. {arranged.for_odd_shapes}")
    return {name: linears for name, linears in matrices.items() if linears[0].unit not in floats}


def _unstack_floats(stacks: Sequence[Linear], contents: Contents) -> None:
    """transformers takes Llama 4's experts apart in any folder of compressed-tensors, even floats."""
    for stack in stacks:
        dtype = contents.dtypes.get(stack.name, stack.weight.dtype)
        modules = {each.name: each.weight.astype(dtype) for each in unstacked(stack, is_transposed=True)}
        replace_weights(contents, {stack.name: modules})
