"""FP8 matrices with a scale for each block, row or matrix."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from ...common.arithmetic import ceil_div
from ...common.errors import InputError
from ...quantization.grid import Codes, grid_of
from ...quantization.packing.bit_fields import reinterpreted
from ...quantization.quantized_tensor import QuantizedTensor
from ...quantization.schemes import fp8_scheme, weights_only
from ...tensors.dtypes import E4M3, E5M2, E8M0, U8, name_of
from ...tensors.tensor import Tensor
from .declaration import MX_BLOCK, Declaration
from .module import Module, Stored, input_scales, module_of, stacked

_FP8 = frozenset({E4M3, E5M2})
_SHARD = re.compile(r"\.shard_\d+\.weight$")
"""The shards of Qwen 4's n-gram table share one scale."""


def take_fp8(raw: Stored, run_time_scales: Mapping[str, Tensor], declared: Declaration) -> dict[str, Module]:
    """Remove each FP8 matrix and its scales from `raw`."""

    def module(name: str, scale_name: str, values: Tensor, scales: Tensor) -> Module:
        if len(values.shape) == 3 and len(scales.shape) > 1 and scales.shape[0] == values.shape[0]:
            return stacked([module(name, scale_name, values[e], scales[e]) for e in range(values.shape[0])])
        stored_as = scales.dtype
        if stored_as == U8 and MX_BLOCK in declared.blocks:  # MXFP8's exponents
            scales = reinterpreted(scales, E8M0)
        by_block, rows, columns = scale_grid(values, scales, declared)
        inputs = input_scales(run_time_scales, name.removesuffix(".weight")) if run_time_scales else ()
        grid = grid_of(Codes(values.dtype), rows, columns, scales.dtype)
        scheme = weights_only(fp8_scheme(grid)) if declared.weight_only else fp8_scheme(grid)
        weight = QuantizedTensor(grid, values, by_block, scheme=scheme, input_scales=inputs)
        return module_of(weight, _Packer(name, scale_name, scales.shape, stored_as == U8))

    modules, scale_names = {}, set()
    for name in [name for name, tensor in raw.items() if tensor.dtype in _FP8 and len(tensor.shape) > 1]:
        scale_name = _scale_name(name, raw)
        if scale_name is None:
            raise InputError(
                f"{raw[name].label} is FP8, and means nothing without its scale, but there is no {name}_scale or "
                f"{name}_scale_inv. Fetch the whole checkpoint, or export from the unquantised model."
            )
        modules[name] = module(name, scale_name, raw.pop(name), raw[scale_name])
        scale_names.add(scale_name)
    for scale_name in scale_names:
        del raw[scale_name]
    return modules


def _scale_name(name: str, raw: Stored) -> str | None:
    """All of these multiply, whatever the first suggests."""
    for suffix in ("_scale_inv", "_scale", "_weight_scale"):
        if name + suffix in raw:
            return name + suffix
    beside = _SHARD.sub(".weight_scale", name) if _SHARD.search(name) else f"{name.rpartition('.')[0]}.scale"
    return beside if beside in raw else None


@dataclass(slots=True)
class _Packer:
    name: str
    scale_name: str
    scale_shape: tuple[int, ...]
    has_bytes_as_scales: bool

    def __call__(self, new: QuantizedTensor) -> Stored:
        scales = reinterpreted(new.scales, U8) if self.has_bytes_as_scales else new.scales
        return {self.name: new.codes, self.scale_name: scales.reshape(*self.scale_shape)}


def scale_grid(values: Tensor, scales: Tensor, declared: Declaration) -> tuple[Tensor, int | None, int | None]:
    """The scales as a matrix, and the rows and columns that one of them covers. None means all."""
    if scales.dtype.kind in "iub":
        raise InputError(
            f"{scales.label} is {name_of(scales.dtype)}, but scales are floats. Use the unquantised model."
        )
    if found := _blocks(values.rows or 1, values.columns or 1, scales.shape, declared.blocks):
        grid, height, width = found
        return scales.reshape(*grid), height, width
    raise InputError(
        f"{scales.label} has shape {list(scales.shape)}, which gives a matrix of {list(values.shape)} no scale for the "
        "whole, for each row, or for each block of a size that the config states. If there are blocks, add "
        "--set quantization_config.weight_block_size=[ROWS,COLUMNS]."
    )


@functools.lru_cache(256)
def _blocks(
    rows: int, columns: int, stored: tuple[int, ...], declared: tuple[tuple[int, int], ...]
) -> tuple[tuple[int, ...], int | None, int | None] | None:
    """The shape of the scales as a matrix, and that of a block. ModelOpt gives its grids axes of length 1."""
    grid = stored[::2] if len(stored) == 4 else (*stored, 1, 1)[:2]
    for height, width in ((None, None), (1, None), *declared):
        blocks = ceil_div(rows, height or rows), ceil_div(columns, width or columns)
        if grid == blocks and math.prod(grid) == math.prod(stored):
            return grid, height, width
    return None
