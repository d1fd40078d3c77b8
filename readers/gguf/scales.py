"""NVFP4's scale for a whole matrix, which a file holds as a tensor beside the blocks."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ...quantization.quantized_tensor import QuantizedTensor
from ...quantization.schemes import FP8_TENSOR, NVFP4, NVFP4_BLOCKS, SCHEMES
from ...tensors.compose import stack
from ...tensors.tensor import Tensor


def with_matrix_scales(tensors: Mapping[str, Tensor], slots: Collection[str]) -> dict[str, Tensor]:
    """Each `X.scale` joins its `X.weight`, unless the model has a slot for it. A scale for the input is only a hint."""
    joined = dict(tensors)
    for name, blocks in tensors.items():
        if not isinstance(blocks, QuantizedTensor) or blocks.grid != NVFP4_BLOCKS:
            continue
        stem = name.removesuffix("weight")
        joined.pop(f"{stem}input_scale", None)
        scales = tensors.get(f"{stem}scale")
        if scales is None or f"{stem}scale" in slots or scales.size * blocks.shape[-2] != blocks.rows:
            continue
        del joined[f"{stem}scale"]
        matrices = [_scaled(blocks, index, scales.reshape(scales.size, 1)) for index in range(scales.size)]
        joined[name] = stack(matrices) if len(blocks.shape) == 3 else matrices[0]
    return joined


def _scaled(blocks: QuantizedTensor, index: int, scales: Tensor) -> QuantizedTensor:
    rows = slice(index * blocks.shape[-2], (index + 1) * blocks.shape[-2])
    codes, of_groups = (each.reshape(each.rows, each.columns)[rows] for each in (blocks.codes, blocks.scales))
    nested = QuantizedTensor(FP8_TENSOR, of_groups, scales[index : index + 1])
    return QuantizedTensor(NVFP4, codes, nested, scheme=SCHEMES["nvfp4-wo"])
