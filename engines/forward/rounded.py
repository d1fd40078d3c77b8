"""Hooks that round activations and the kv cache as a GPU's quantised kernels do."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...canonical.model import DecoderModel
from ...canonical.parts.attention import Attention
from ...quantization.algorithms.nearest import nearest, with_tensor_scale
from ...quantization.grid import Grid
from ...quantization.quantized_tensor import QuantizedTensor, quantized_under
from ...quantization.schemes import FP8_TENSOR
from ...quantization.views import as_quantized
from ...tensors.compose import from_array
from ...tensors.dtypes import F32, Array
from ...tensors.tensor import Tensor
from .weights import Hooks


def rounded_at_run_time(model: DecoderModel) -> list[str]:
    """What a GPU rounds when it runs this model, in words."""
    rounded = []
    if any(each.scheme.activations for each in quantized_under(model.tensors.values())):
        rounded.append("activations")
    if model.quantization.kv_scales:
        rounded.append("the kv cache")
    return rounded


def rounding_hooks(model: DecoderModel) -> Hooks:
    kv_scales = {
        f"layers.{layer}.{Attention.NAME}.{part}": scale
        for layer, scales in model.quantization.kv_scales.items()
        for part, scale in zip("kv", scales, strict=True)
    }

    def round_input(name: str, x: Array) -> Array:
        quantized = as_quantized(model[name]) or next(quantized_under([model[name]]), None)
        return _rounded(x, quantized) if quantized and np.isfinite(x).all() else x

    def round_cached(name: str, new: Array) -> Array:
        return _on_grid(new, FP8_TENSOR, kv_scales[name]) if name in kv_scales else new

    return Hooks(round_input, round_cached)


def _rounded(x: Array, weight: QuantizedTensor) -> Array:
    """The activations that meet `weight`, as its kernel rounds them."""
    grid = weight.scheme.activations
    if grid is None:
        return x
    if scale := max(weight.input_scales, key=lambda each: each.numpy(F32).item(), default=None):
        return _on_grid(x, grid if grid.has_tensor_scale else FP8_TENSOR, scale)
    return nearest(
        from_array(np.ascontiguousarray(x, F32)), replace(grid, columns=grid.columns and weight.group)
    ).numpy()


def _on_grid(x: Array, grid: Grid, scale: Tensor) -> Array:
    """With a calibrated scale, beyond whose range the kernels saturate."""
    if grid.is_per_tensor:
        limit = grid.codes.limit * scale.numpy(F32).item()
        x = np.clip(x, -limit, limit)
    rows = from_array(np.ascontiguousarray(x, F32).reshape(len(x), -1))
    return with_tensor_scale(rows, grid, scale.reshape(1, 1)).numpy().reshape(x.shape)
