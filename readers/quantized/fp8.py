"""FP8 matrices with a scale for each block, row or matrix."""

from __future__ import annotations

from ...common.arithmetic import ceil_div
from ...common.errors import InputError
from ...tensors.compose import stack
from ...tensors.dtypes import E4M3, E5M2, name_of
from ...tensors.quantize import dequantize
from ...tensors.tensor import Tensor
from .declaration import Fp8

_SCALES = ("_scale_inv", "_scale")
"""Both multiply, whatever the first name suggests."""


def take_fp8(raw: dict[str, Tensor], declared: Fp8) -> dict[str, Tensor]:
    """Remove each FP8 matrix and its scales from `raw`, and return their products."""
    products = {}
    for name in [name for name, tensor in raw.items() if tensor.dtype in (E4M3, E5M2) and len(tensor.shape) > 1]:
        values = raw.pop(name)
        suffix = next((suffix for suffix in _SCALES if name + suffix in raw), None)
        if suffix is None:
            raise InputError(
                f"{values.label} is FP8, and means nothing without its scale, but there is no {name}_scale or "
                f"{name}_scale_inv. Fetch the whole checkpoint, or export from the unquantised model."
            )
        products[name] = _scaled(values, raw.pop(name + suffix), declared)
    return products


def _scaled(values: Tensor, scales: Tensor, declared: Fp8) -> Tensor:
    if scales.dtype.kind in "iub":
        raise InputError(
            f"{scales.label} is {name_of(scales.dtype)}, but scales are floats. Use the unquantised model."
        )
    if len(values.shape) == 3 and len(scales.shape) > 1 and scales.shape[0] == values.shape[0]:
        return stack([_scaled(values[expert], scales[expert], declared) for expert in range(values.shape[0])])
    rows, columns = max(1, values.rows), max(1, values.columns)
    # ModelOpt gives its grids axes of length 1.
    grid = scales.shape[::2] if len(scales.shape) == 4 else (*scales.shape, 1, 1)[:2]
    for height, width in ((rows, columns), (1, columns), *declared.blocks):
        if grid == (ceil_div(rows, height), ceil_div(columns, width)) and grid[0] * grid[1] == scales.size:
            return dequantize(values, scales, width, height)
    raise InputError(
        f"{scales.label} has shape {list(scales.shape)}, which gives a matrix of {list(values.shape)} no scale for the "
        "whole, for each row, or for each block of a size that the config states. If there are blocks, add "
        "--set quantization_config.weight_block_size=[ROWS,COLUMNS]."
    )
