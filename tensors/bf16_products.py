"""Matrix products in bf16, summed in fp32. Processors that have an instruction for them do twice as many as in fp32."""

from __future__ import annotations

import numpy as np

from ..common.arithmetic import ceil_div
from . import kernels
from .dtypes import BF16, Array

AVAILABLE = hasattr(kernels.native, "add_bf16_product")
_PANEL = 64
_CACHE_LINE = 64
_PAIR = np.dtype(np.uint32)


def packed(right: Array) -> Array:
    """A matrix with an even number of columns, rounded to bf16 and laid out for `add_product`."""
    pairs = right.shape[1] // 2
    size = ceil_div(len(right), _PANEL) * pairs * _PANEL
    memory = np.zeros(size + _CACHE_LINE, _PAIR)
    start = -memory.ctypes.data % _CACHE_LINE // _PAIR.itemsize
    panels = memory[start : start + size].reshape(-1, pairs, _PANEL)
    rounded = np.empty((_PANEL, right.shape[1]), BF16)
    for top, panel in zip(range(0, len(right), _PANEL), panels, strict=True):
        rows = np.ascontiguousarray(right[top : top + _PANEL])
        kernels.convert(rows, rounded[: len(rows)])
        kernels.transpose(rounded[: len(rows)].view(_PAIR), panel[:, : len(rows)])
    return panels.reshape(-1, _PANEL)


def add_product(out: Array, left: Array, right: Array) -> None:
    """out += left @ right.T, where `left` is bf16 and `right` is `packed`. A narrower `out` takes the first columns."""
    assert kernels.native
    kernels.native.add_bf16_product(out, left.view(_PAIR), right)
