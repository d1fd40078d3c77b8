"""A source's own codes as ggml's blocks, where a block type has their grid."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...quantization.conversion import convert, is_in_order
from ...quantization.grid import FP4, INT4, UINT4, UINT4_MIDDLE
from ...quantization.packing.bit_fields import shifted
from ...quantization.packing.ggml import Blocks
from ...quantization.policy import Linear
from ...quantization.quantized_tensor import QuantizedTensor
from ...quantization.schemes import MXFP4, NVFP4, NVFP4_BLOCKS, Q4_0, Q8_0
from ...quantization.views import as_quantized
from ...runtime_formats.gguf.writer import RawBlocks
from ...tensors.compose import concat
from ...tensors.dtypes import BF16, F16, F32, I8
from ...tensors.tensor import Tensor
from .copied_blocks import blocks_under
from .fit import Fit

_APPLY_SCALES = ("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "gemma4", "nemotron_h", "nemotron_h_moe")
"""Build 9222 of llama.cpp loads NVFP4's scales in every architecture, but in the others it leaves them unused."""
_SCALED_MATRICES = {
    *(f"attn_{name}" for name in ("q", "k", "v", "qkv", "gate", "output")),
    *(f"ffn_{name}{kind}" for name in ("gate", "up", "down") for kind in ("", "_exps", "_shexp")),
    *(f"ssm_{name}" for name in ("in", "out", "alpha", "beta")),
}


class Kept(NamedTuple):
    blocks: RawBlocks
    scales: Tensor | None = None
    """NVFP4's scale for the whole matrix, or for each expert. It is stored as a tensor of its own."""


def kept_codes(linear: Linear, found: Fit) -> Kept | None:
    """None if a value would change."""
    weight = linear.weight
    if copied := blocks_under(weight):
        blocks, source = copied
        return Kept(RawBlocks(blocks, source.name, weight))
    matrices = [weight[index] for index in range(weight.shape[0])] if len(weight.shape) == 3 else [weight]
    parts, scales = [], []
    for matrix in matrices:
        quantized = as_quantized(matrix)
        if quantized is None or (on_grid := _on_a_ggml_grid(quantized)) is None:
            return None
        if isinstance(on_grid.scales, QuantizedTensor):
            scales.append(on_grid.scales.scales.astype(F32).reshape(1))
            on_grid = QuantizedTensor(NVFP4_BLOCKS, on_grid.codes, on_grid.scales.codes)
        parts.append(Blocks(on_grid))
    if len({part.kind for part in parts}) > 1 or weight.columns % parts[0].kind.values:
        return None
    if scales and not _takes_scale(linear, found):
        return None
    return Kept(RawBlocks(concat(parts), parts[0].kind.name, weight), concat(scales) if scales else None)


def _takes_scale(linear: Linear, found: Fit) -> bool:
    architecture, matrix = found.architecture.name, linear.name.split(".")[-2]
    if any(name.removesuffix("weight") + "bias" in found.model.tensors for name in linear.inputs):
        return False  # llama.cpp would scale the bias too.
    if (architecture, matrix) == ("gemma4", "ffn_down_exps"):  # The model has scales of its own under that name.
        return False
    return architecture in _APPLY_SCALES and matrix in _SCALED_MATRICES


def _on_a_ggml_grid(tensor: QuantizedTensor) -> QuantizedTensor | None:
    if tensor.input_factors or tensor.minimums or tensor.grid.bias or not is_in_order(tensor):
        return None
    tensor = replace(tensor, order=None)
    if tensor.grid.codes != FP4:
        return _in_symmetric_blocks(tensor)
    if isinstance(tensor.scales, QuantizedTensor):
        return convert(tensor, NVFP4) if tensor.group == NVFP4.columns else None
    is_mxfp4 = (tensor.group, tensor.scales.dtype) == (MXFP4.columns, MXFP4.scales)
    return replace(tensor, grid=MXFP4) if is_mxfp4 else None


def _in_symmetric_blocks(tensor: QuantizedTensor) -> QuantizedTensor | None:
    """Integers of 4 or 8 bits as Q4_0 or Q8_0. It reads any zero points, and scales that have more than 16 bits."""
    if tensor.zeros:
        if tensor.grid.codes != UINT4 or (tensor.zeros.numpy() != UINT4_MIDDLE).any():
            return None
        grid = replace(tensor.grid, codes=INT4, zeros=None)
        tensor = QuantizedTensor(grid, shifted(tensor.codes, -UINT4_MIDDLE, I8), tensor.scales)
    grid = Q4_0 if tensor.grid.codes == INT4 else Q8_0
    converted = convert(tensor, grid)
    if converted is None or not _is_exact_in_fp16(tensor.scales):
        return None
    return QuantizedTensor(grid, converted.codes, converted.scales.astype(F16))


def _is_exact_in_fp16(scales: Tensor) -> bool:
    """fp16 holds every bf16 scale down to 8e-6. Below that it is off by at most 3e-8, as any fp16 weight is."""
    if scales.dtype in (F16, BF16):
        return True
    values = scales.numpy(F32)
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(F16), values)
