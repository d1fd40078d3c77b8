"""`--quant keep`: the layer of TensorRT-LLM that takes a source's own codes and scales."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ...canonical.model import Model
from ...common.arithmetic import ceil_div
from ...common.coded import Coded
from ...common.errors import UnsupportedError, listing
from ...runtime_formats.quantized import without_losses
from ...tensors.compose import concat, zeros
from ...tensors.dtypes import E4M3, F32
from ...tensors.measured import peak_of
from ...tensors.quantized import OnGrid, Parts, Quantized
from ...tensors.quantized_views import (
    is_off_its_grid,
    is_view_of_quantized,
    matrix_scales,
    parts_of,
    quantized_under,
    simplified,
)
from ...tensors.reading import ancestry
from ...tensors.regrid import round_like
from ...tensors.tensor import Tensor
from .options import TrtllmOptions
from .quantization import GROUP_SIZES, Quantization
from .units import units_of

_INTEGERS = ("int4-group", "gptq", "awq")


def refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"TensorRT-LLM's checkpoint cannot keep the source's quantisation: {reason}. `weightcast export hf` keeps it. "
        "Here, use --quant none for floats."
    )


def keeps(model: Model, options: TrtllmOptions) -> bool:
    return options.quant == "keep"


def prepare(model: Model, options: TrtllmOptions) -> Model:
    if not (model.is_modelled and keeps(model, options)):
        return model
    return replace(model, checks=(*model.checks, *checks(model)), warnings=without_losses(model.warnings))


def checks(model: Model) -> list[_Symmetric]:
    """What only the values tell of whether the codes can be kept."""
    experts = [model[spec.name] for spec in model.config.tensors() if spec.expert is not None]
    return [_Symmetric(experts)] if any(each.parts.zeros for each in quantized_under(experts)) else []


def changed_matrices(model: Model) -> list[str]:
    """The layers' quantised matrices that an adapter or a folded scale has taken off their grid."""
    matrices = {spec.name: model[spec.name] for unit in units_of(model.config) for spec in unit.specs}
    return [name for name, each in matrices.items() if is_off_its_grid(each)]


@dataclass(frozen=True)
class _Symmetric:
    experts: Sequence[Tensor]

    def __call__(self) -> tuple[()]:
        for expert in self.experts:
            parts = fused_parts([expert])
            if parts and parts.zeros and (parts.zeros.numpy() != 8).any():
                raise refusal(f"its experts have no zero points, and {expert.label} needs them")
        return ()


def kept_quantizations(model: Model, kv_cache: str | None) -> list[Quantization]:
    """The ways to keep the source's scheme, the best first. It reads the scales that fused matrices must share."""
    kv_cache = kv_cache or ("fp8" if model.quantization.kv_scales else None)
    found, floats, coded = list[Parts](), list[str](), set[str]()
    for unit in units_of(model.config):
        fused = [fused_parts([model[spec.name] for spec in specs]) for specs in unit.by_expert()]
        if len({(parts is None, bool(parts and parts.input_factors)) for parts in fused}) > 1:
            raise refusal(f"the experts of layer {unit.layer} must be alike in their scheme and their inputs' factors")
        if fused[0]:
            found += filter(None, fused)
            coded.update(unit.builder_names)
        else:
            floats += unit.builder_names
    if not found:
        return [Quantization(model.quantization.by_builder, kv_cache)]
    if partly := coded.intersection(floats):
        raise refusal(f"it quantises all the experts of {min(partly)} or none")
    schemes = {_scheme(parts) for parts in found}
    if schemes == {"fp8", "fp8-static"}:
        schemes = {"fp8"}
    if len(schemes) > 1:
        raise refusal(f"it has one scheme for all layers, and the source mixes {listing(sorted(schemes))}")
    kept = Quantization(schemes.pop(), kv_cache, is_kept=True, excluded=tuple(dict.fromkeys(floats)))
    if kept.scheme != "int4-group":
        return [kept]
    sizes = [size for size in GROUP_SIZES if all(parts.group % size == 0 for parts in found)]
    if not sizes:
        raise refusal(f"its int4 kernels take groups of 64 or 128, and the source's have {found[0].group}")
    return [replace(kept, group=size, has_zeros=any(parts.zeros for parts in found)) for size in sizes]


def _scheme(parts: Parts) -> str:
    if parts.order:
        raise refusal("it cannot reorder a matrix's inputs, as this GPTQ model's act-order does")
    if parts.scheme in _INTEGERS and parts.bits == 4:
        return "int4-group"
    if parts.scheme == "nvfp4" and not parts.input_scales:
        raise refusal("its NVFP4 needs the scales of activations, which the source lacks")
    if parts.scheme == "nvfp4" or (parts.scheme in ("fp8", "fp8-static") and parts.codes.dtype == E4M3):
        return parts.scheme
    raise refusal(f"it has no layer for {parts.scheme} with codes of {parts.bits} bits")


def fused_parts(matrices: Sequence[Tensor]) -> Parts | None:
    """Those of the matrices joined by rows, or None if they are floats. Changed values are rounded again."""
    if not any(isinstance(each, OnGrid) for each in ancestry(matrices)):
        return None
    pieces = [parts_of(each) if is_view_of_quantized(each) else _rounded_again(each) for each in _pieces(matrices)]
    if not (parts := _joined(pieces)):
        raise refusal(f"{concat(matrices).label} does not have the one scheme and scale that its fused layer takes")
    return parts


def _pieces(matrices: Sequence[Tensor]) -> Sequence[Tensor]:
    """What is kept or rounded again as a whole. An unchanged matrix is rounded only for a scale that it shares."""
    is_changed = [not is_view_of_quantized(matrix) for matrix in matrices]
    if all(is_changed) or (any(is_changed) and frozenset.intersection(*map(matrix_scales, matrices))):
        return [concat(matrices)]
    return matrices


def _joined(pieces: Sequence[Parts | None]) -> Parts | None:
    """Each is first refused or simplified alone: a GPTQ matrix has an order of its own, even if it is plain."""
    found = [simple for parts in pieces if parts and (simple := simplified(parts))]
    for parts in found:
        _scheme(parts)
    joined = parts_of(concat([Quantized(parts) for parts in found])) if len(found) == len(pieces) else None
    return joined and simplified(joined)


def _rounded_again(matrix: Tensor) -> Parts | None:
    sources = [simple for each in quantized_under([matrix]) if (simple := simplified(each.parts))]
    if not sources:
        return None
    like = sources[0]
    rows = matrix.rows if like.scheme == "fp8-static" else 1
    group = matrix.columns if like.scheme in ("fp8", "fp8-static") else like.group
    grid = zeros((matrix.rows // rows, ceil_div(matrix.columns, group)), F32)
    form = replace(like, scales=grid, group=group, block_rows=rows, input_factors=())
    form = replace(form, codes=zeros(matrix.shape, like.codes.dtype), zeros=like.zeros and grid)
    inputs = sorted((scale for each in sources for scale in each.input_scales), key=lambda each: each.numpy(F32).item())
    return replace(round_like(form, matrix, peak_of([matrix])), input_scales=tuple(inputs[-1:]))


def caveats(model: Model, kept: Quantization) -> Iterator[str]:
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
    if kept.scheme == "fp8" and any(each.parts.input_scales for each in quantized_under(tensors.values())):
        yield Coded(
            "run-time-scales-left-out",
            "Fused matrices differ in scale, so each row keeps its own and activations are scaled at run time. "
            "To have one scale, as B200 and B300 need, round anew with --quant fp8-static.",
        )
