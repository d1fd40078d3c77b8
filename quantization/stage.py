"""`quantize`, which each exporter calls once: after its folds and naming, and before it packs or splits ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from ..common.errors import UnsupportedError
from ..tensors.dtypes import F32
from ..tensors.measured import peak_of
from ..tensors.tensor import Tensor
from .algorithms.nearest import nearest, tensor_scale
from .grid import Grid
from .policy import Linear, Policy
from .quantized_tensor import QuantizedTensor, quantized_under
from .schemes import Scheme
from .statistics import Measurements, Statistics
from .views import is_view_of_quantized

Rounding = Callable[[Scheme], str]
"""Which of `schemes.METHODS` chooses the scales and codes of a scheme."""


def quantize(
    linears: Iterable[Linear],
    policy: Policy,
    measurements: Measurements | None = None,
    rounding: Rounding = lambda scheme: "nearest",
) -> dict[str, QuantizedTensor]:
    """By name, the linears that are rounded. The others stay as they are: in floats, or in the source's own codes.

    It is lazy, and reads nothing but the scales that the source's fused matrices may share.
    """
    measurements = measurements or Measurements()
    sharing: dict[tuple[Scheme, Hashable], list[Linear]] = defaultdict(list)
    keeping: dict[Hashable, list[tuple[Linear, QuantizedTensor]]] = defaultdict(list)
    rounded: dict[str, QuantizedTensor] = {}
    for linear in linears:
        wanted = policy(linear)
        if isinstance(wanted, QuantizedTensor):
            keeping[linear.fusion_key or linear.name].append((linear, wanted))
        elif wanted and (wanted.weights.has_tensor_scale or wanted.needs_data):
            sharing[wanted, linear.fusion_key or linear.name].append(linear)
        elif wanted:
            rounded.update(_rounded([linear], wanted, measurements, rounding(wanted)))
    for (scheme, _), fused in sharing.items():
        rounded.update(_rounded(fused, scheme, measurements, rounding(scheme)))
    for kept in keeping.values():
        rounded.update(_rounded_again(kept))
    return rounded


def _rounded(
    fused: Sequence[Linear], scheme: Scheme, measurements: Measurements, method: str
) -> Iterator[tuple[str, QuantizedTensor]]:
    grid, input_scales = scheme.weights, tuple[Tensor, ...]()
    peak = peak_of([each.weight for each in fused]) if grid.has_tensor_scale else None
    if scheme.activations and scheme.needs_data:
        inputs = [name for each in fused for name in each.inputs]
        input_scales = (tensor_scale(measurements.peak(inputs), scheme.activations),)
    for linear in fused:
        name, weight, *_ = linear
        if isinstance(grid.scales, Grid) and weight.columns % (grid.columns or 1):
            raise UnsupportedError(
                f"--quant {scheme} needs inputs in groups of {grid.columns}, and {name} has {weight.columns}. "
                "Use --quant fp8-static."
            )
        found = _by_method(linear, grid, peak, measurements, method)
        yield name, replace(found, scheme=scheme, input_scales=input_scales)


def _by_method(
    linear: Linear, grid: Grid, peak: Tensor | None, measurements: Measurements, method: str
) -> QuantizedTensor:
    """GPTQ falls back on search for a matrix that has no Hessian, such as an embedding."""
    if method == "nearest":
        return nearest(linear.weight, grid, Statistics(peak))
    statistics = Statistics(peak, measurements.importance_of(linear))
    defer = measurements.defer_gptq
    if method == "gptq" and defer and (deferred := defer(linear, grid, statistics)):
        return deferred
    from .algorithms.search import search

    return search(linear.weight, grid, statistics)


def _rounded_again(fused: Sequence[tuple[Linear, QuantizedTensor]]) -> Iterator[tuple[str, QuantizedTensor]]:
    """The matrices that an adapter or a fold changed, in the form that they had, and those that share their scale."""
    if all(is_view_of_quantized(linear.weight) for linear, _ in fused):
        return
    sharing = defaultdict(list)
    for linear, like in fused:
        sharing[shared_scales(like) or linear.name].append((linear, like))
    for together in sharing.values():
        weights = [linear.weight for linear, _ in together]
        statistics = Statistics(peak_of(weights))
        if not all(map(is_view_of_quantized, weights)):
            for linear, like in together:
                again = nearest(linear.weight, like.grid, statistics, like.order)
                yield linear.name, replace(again, scheme=like.scheme, input_scales=like.input_scales)


def shared_scales(matrix: Tensor) -> frozenset[bytes]:
    """The values of the scales that cover all rows of the quantised weights under `matrix`. It reads them."""
    scales = (scale for each in quantized_under([matrix]) for scale in (each.tensor_scale, *each.input_factors))
    return frozenset(scale.numpy(F32).tobytes() for scale in scales if scale)
