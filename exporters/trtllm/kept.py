"""`--quant keep`: the layer of TensorRT-LLM that takes a source's own codes and scales."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from ...canonical.model import DecoderModel
from ...common.coded import Coded
from ...common.errors import UnsupportedError, listing
from ...quantization.conversion import simplified
from ...quantization.grid import FP8, UINT4_MIDDLE
from ...quantization.policy import Linear, Policy
from ...quantization.quantized_tensor import QuantizedTensor, quantized_under
from ...quantization.schemes import NVFP4, SCHEMES, Scheme
from ...quantization.stage import quantize, shared_scales
from ...quantization.views import as_quantized, comes_from_codes, is_off_its_grid
from ...tensors.compose import concat
from ...tensors.dtypes import F32
from ...tensors.tensor import Tensor
from .quantization import GROUP_SIZES, RankQuantization
from .units import units_of


def refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"TensorRT-LLM's checkpoint cannot keep the source's quantisation: {reason}. `weightcast export hf` keeps it. "
        "Here, use --quant none for floats."
    )


def changed_matrices(model: DecoderModel) -> list[str]:
    """The layers' quantised matrices that an adapter or a folded scale has taken off their grid."""
    matrices = {spec.name: model[spec.name] for unit in units_of(model.config) for spec in unit.specs}
    return [name for name, each in matrices.items() if is_off_its_grid(each)]


def refuse_experts_zero_points(model: DecoderModel) -> tuple[()]:
    """A check, since only the values tell whether zero points say anything."""
    experts = (model[spec.name] for spec in model.config.tensors() if spec.expert is not None)
    for expert in experts:
        if any(each.zeros for each in quantized_under([expert])):
            fused = [Linear("", expert)]
            found = joined(fused, quantize(fused, policy([fused])))
            if found and found.zeros and (found.zeros.numpy() != UINT4_MIDDLE).any():
                raise refusal(f"its experts have no zero points, and {expert.label} needs them")
    return ()


def kept_quantizations(model: DecoderModel, kv_cache: str | None) -> list[RankQuantization]:
    """The ways to keep the source's scheme, the best first. It reads the scales that fused matrices must share."""
    kv_cache = kv_cache or ("fp8" if model.quantization.kv_scales else None)
    found, floats, coded = list[QuantizedTensor](), list[str](), set[str]()
    for unit in units_of(model.config):
        sets = unit.by_expert(model.tensors)
        rounded = quantize(chain(*sets), policy(sets))
        fused = [joined(linears, rounded) for linears in sets]
        if len({(each is None, bool(each and each.input_factors)) for each in fused}) > 1:
            raise refusal(f"the experts of layer {unit.layer} must be alike in their scheme and their inputs' factors")
        if fused[0]:
            found += filter(None, fused)
            coded.update(unit.builder_names)
        else:
            floats += unit.builder_names
    if not found:
        return [RankQuantization(model.quantization.by_builder, kv_cache)]
    if partly := coded.intersection(floats):
        raise refusal(f"it quantises all the experts of {min(partly)} or none")
    schemes = set(map(_layer_for, found))
    if all(scheme.weights.codes == FP8 for scheme in schemes) and len(schemes) > 1:
        schemes = {SCHEMES["fp8"]}  # One scale is exactly one for each row.
    if len(schemes) > 1:
        raise refusal(f"it has one scheme for all layers, and the source mixes {listing(sorted(map(str, schemes)))}")
    kept = RankQuantization(schemes.pop(), kv_cache, is_kept=True, excluded=tuple(dict.fromkeys(floats)))
    if not kept.is_int4_in_groups:
        return [kept]
    sizes = [size for size in GROUP_SIZES if all(each.group % size == 0 for each in found)]
    if not sizes:
        raise refusal(f"its int4 kernels take groups of 64 or 128, and the source's have {found[0].group}")
    return [replace(kept, group=size, has_zeros=any(each.zeros for each in found)) for size in sizes]


def _layer_for(weight: QuantizedTensor) -> Scheme:
    """The scheme of the builder's layer that takes these codes."""
    grid = weight.grid
    if weight.order:
        raise refusal("it cannot reorder a matrix's inputs, as this GPTQ model's act-order does")
    if grid.codes.is_integer and grid.codes.bits == 4 and grid.minimums is None:
        return SCHEMES["int4-group"]
    if weight.scheme.weights == NVFP4 and not weight.input_scales:
        raise refusal("its NVFP4 needs the scales of activations, which the source lacks")
    if weight.scheme.weights == NVFP4 or (grid.codes == FP8 and weight.scheme.algorithm):
        return SCHEMES[weight.scheme.name]
    raise refusal(f"it has no layer for {weight.scheme} with codes of {grid.codes.bits} bits")


def policy(sets: Iterable[Sequence[Linear]]) -> Policy:
    """The form in which a changed matrix is rounded again. An unchanged one is only for a scale that it shares."""
    forms: dict[str, QuantizedTensor | None] = {}
    for fused in sets:
        changed = [each for each in fused if is_off_its_grid(each.weight)]
        weights = [each.weight for each in fused]
        if len(changed) == len(fused) or (changed and frozenset.intersection(*map(shared_scales, weights))):
            forms |= dict.fromkeys((each.name for each in fused), _form_under(weights))
        else:
            forms |= {each.name: _form_under([each.weight]) for each in changed}
    return lambda linear: forms.get(linear.name)


def _form_under(matrices: Sequence[Tensor]) -> QuantizedTensor | None:
    """That of the source's weights, with the builder's fp32 scales and the largest of their inputs' scales."""
    sources = list(filter(None, map(simplified, quantized_under(matrices))))
    if not sources:
        return None
    like = sources[0]
    _layer_for(like)
    grid = like.scheme.weights if like.scheme.weights == NVFP4 else replace(like.grid, scales=F32)
    inputs = sorted((scale for each in sources for scale in each.input_scales), key=lambda each: each.numpy(F32).item())
    return replace(like, grid=grid, input_scales=tuple(inputs[-1:]))


def joined(fused: Sequence[Linear], rounded: Mapping[str, QuantizedTensor]) -> QuantizedTensor | None:
    """Fused matrices, or what they were rounded to again, as the one that their layer takes. None for floats."""
    weights = [rounded.get(each.name, each.weight) for each in fused]
    if not comes_from_codes(weights):
        return None
    # Each is first simplified alone: a GPTQ matrix has an order of its own, even if it is plain.
    pieces = [simple for each in map(as_quantized, weights) if each and (simple := simplified(each))]
    for piece in pieces:
        _layer_for(piece)
    whole = as_quantized(concat(pieces)) if len(pieces) == len(weights) else None
    if not (found := whole and simplified(whole)):
        raise refusal(f"{concat(weights).label} does not have the one scheme and scale that its fused layer takes")
    return found


def caveats(model: DecoderModel, kept: RankQuantization) -> Iterator[str]:
    """What is not kept bit for bit after all."""
    tensors = model.tensors
    matrices = {spec.name for unit in units_of(model.config) for spec in unit.specs}
    quantised = [name for name, tensor in tensors.items() if any(quantized_under([tensor]))]
    if changed := changed_matrices(model):
        yield Coded(
            "requantised",
            f"{len(changed)} matrices are dequantised, changed by an adapter or a folded scale, and rounded again, "
            "which blurs a small change. --quant none keeps all of it.",
        )
    if others := [name for name in quantised if name not in matrices]:
        yield Coded("dequantised", f"TensorRT-LLM holds {listing(others, 3)} in floats, so that is dequantised.")
    if kept.is_fp8_by_row and any(each.input_scales for each in quantized_under(tensors.values())):
        yield Coded(
            "run-time-scales-left-out",
            "Fused matrices differ in scale, so each row keeps its own and activations are scaled at run time. "
            "To have one scale, as B200 and B300 need, round anew with --quant fp8-static.",
        )
