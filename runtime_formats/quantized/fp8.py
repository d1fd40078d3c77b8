"""FP8 matrices with a scale for each block, row or matrix."""

from __future__ import annotations

from collections.abc import Mapping

from ...common.arithmetic import ceil_div
from ...common.errors import InputError
from ...tensors.dtypes import E4M3, E5M2, name_of
from ...tensors.quantize import fp8_scheme
from ...tensors.quantized import Parts
from ...tensors.tensor import Tensor
from .declaration import Declaration
from .module import Module, Stored, input_scales, module_of, stacked


def take_fp8(raw: Stored, run_time_scales: Mapping[str, Tensor], declared: Declaration) -> dict[str, Module]:
    """Remove each FP8 matrix and its scales from `raw`."""

    def module(name: str, scale_name: str, values: Tensor, scales: Tensor) -> Module:
        if len(values.shape) == 3 and len(scales.shape) > 1 and scales.shape[0] == values.shape[0]:
            return stacked([module(name, scale_name, values[e], scales[e]) for e in range(values.shape[0])])
        grid, rows, columns = scale_grid(values, scales, declared)
        inputs = input_scales(run_time_scales, name.removesuffix(".weight"))
        scheme = fp8_scheme(grid, rows)
        parts = Parts(scheme, values, grid, columns, rows, input_scales=inputs, weight_only=declared.weight_only)
        return module_of(parts, lambda new: {name: new.codes, scale_name: new.scales.reshape(*scales.shape)})

    modules = {}
    for name in [name for name, tensor in raw.items() if tensor.dtype in (E4M3, E5M2) and len(tensor.shape) > 1]:
        # All of these multiply, whatever the first suggests.
        candidates = (f"{name}_scale_inv", f"{name}_scale", f"{name}_weight_scale", f"{name.rpartition('.')[0]}.scale")
        scale_name = next((each for each in candidates if each in raw), None)
        if scale_name is None:
            raise InputError(
                f"{raw[name].label} is FP8, and means nothing without its scale, but there is no {name}_scale or "
                f"{name}_scale_inv. Fetch the whole checkpoint, or export from the unquantised model."
            )
        modules[name] = module(name, scale_name, raw.pop(name), raw.pop(scale_name))
    return modules


def scale_grid(values: Tensor, scales: Tensor, declared: Declaration) -> tuple[Tensor, int, int]:
    """The scales as a matrix, and the rows and columns that one of them covers."""
    if scales.dtype.kind in "iub":
        raise InputError(
            f"{scales.label} is {name_of(scales.dtype)}, but scales are floats. Use the unquantised model."
        )
    rows, columns = max(1, values.rows), max(1, values.columns)
    # ModelOpt gives its grids axes of length 1.
    grid = scales.shape[::2] if len(scales.shape) == 4 else (*scales.shape, 1, 1)[:2]
    for height, width in ((rows, columns), (1, columns), *declared.blocks):
        if grid == (ceil_div(rows, height), ceil_div(columns, width)) and grid[0] * grid[1] == scales.size:
            return scales.reshape(*grid), height, width
    raise InputError(
        f"{scales.label} has shape {list(scales.shape)}, which gives a matrix of {list(values.shape)} no scale for the "
        "whole, for each row, or for each block of a size that the config states. If there are blocks, add "
        "--set quantization_config.weight_block_size=[ROWS,COLUMNS]."
    )
