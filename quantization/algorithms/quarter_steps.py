"""Rounding to yalm's int4, whose zero points go in quarter steps and whose scales have 5 bits of mantissa."""

from __future__ import annotations

import numpy as np

from ...common.errors import InputError
from ...tensors import kernels
from ...tensors.dtypes import F32, U8, Array
from ...tensors.scratch import scratch
from ...tensors.tensor import Tensor
from ..grid import Grid
from ..packing.yalm_tiles import GROUP, LEAST_SCALE, ROWS, SCALE_SHIFT, scale_of

_SCALES_TRIED = 6
_MOST_SCALE = LEAST_SCALE + 1023

_round_in_c = getattr(kernels.native, "quarter_steps", None)


def round_in_quarter_steps(matrix: Tensor, grid: Grid, weights: Array, top: int, wanted: str) -> dict[str, Array]:
    height, width = weights.shape
    shape = height + -height % ROWS, width + -width % GROUP
    codes = np.empty(shape, U8)
    scales, zeros = np.empty((2, shape[0], shape[1] // GROUP), F32)
    with scratch(shape, F32) as padded:
        padded[height:], padded[:, width:] = 0, 0
        kernels.convert(weights, padded[:height, :width])
        is_found = (_round_in_c or _round_in_numpy)(padded, codes, scales, zeros)
    if not is_found:
        raise InputError(
            f"{matrix.label or 'A matrix'} has neighbouring weights that lie about 1,000 or more apart, "
            "which int4 cannot hold. Use --quant int8."
        )
    return {"codes": codes[:height, :width], "scales": scales[:height], "zeros": zeros[:height]}


def _round_in_numpy(weights: Array, codes: Array, scales: Array, zeros: Array) -> bool:
    """Returns whether every group found a scale. tensors/native/quarter_steps.c gives the same bits.

    It tries the finest few scales, each with every quarter of a step for the zero point. A pair must bring every weight
    within half a step, and the least squared error wins.
    """
    x = np.ascontiguousarray(weights.reshape(len(weights), -1, GROUP).transpose(2, 0, 1))
    low, high = np.minimum(x.min(axis=0), 0), np.maximum(x.max(axis=0), 0)
    least_error = np.full_like(low, np.inf)
    with np.errstate(all="ignore"):
        finest = np.maximum((np.abs((high - low) / 16).view(np.int32) >> SCALE_SHIFT) + 1, LEAST_SCALE)
        for attempt in range(_SCALES_TRIED):
            scale = scale_of(np.minimum(finest + attempt, _MOST_SCALE))
            inverse = 1 / scale
            for fraction in (0.0, 0.25, 0.5, 0.75):
                steps = x * inverse + fraction
                error = np.square(steps - np.rint(steps)).sum(axis=0) * scale * scale
                zero = np.maximum(np.rint(-low * inverse - fraction), 0) + fraction
                better = (error < least_error) & (high * inverse + zero <= 15.5)
                scales[better], zeros[better], least_error[better] = scale[better], zero[better], error[better]
        codes[...] = np.rint(x * (1 / scales) + zeros).clip(0, 15).transpose(1, 2, 0).reshape(codes.shape)
    return bool(np.isfinite(least_error).all())
