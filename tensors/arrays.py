"""Code that runs on numpy's arrays and on torch's, on any device: it uses the names that the two libraries share."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..common.errors import import_extra
from .dtypes import BF16, F32, Array


def namespace(array: Array) -> Any:
    """The module `numpy` or `torch`."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def device_of(array: Array) -> str | None:
    """torch's name for where it lies, or None for numpy's."""
    return None if isinstance(array, np.ndarray) else str(array.device)


def to_device(values: Array, device: str | None) -> Array:
    """numpy's `values` as torch's on a device, or as they are for None."""
    if device is None:
        return values
    torch = import_extra("torch", "torch")
    values = np.require(values, requirements=["C_CONTIGUOUS", "WRITEABLE"])
    is_bf16 = values.dtype == BF16  # torch takes no such array, only its bits.
    tensor = torch.from_numpy(values.view(np.int16)).view(torch.bfloat16) if is_bf16 else torch.from_numpy(values)
    moved: Array = tensor.to(device)
    return moved


def beside(array: Array, values: Array) -> Array:
    """numpy's `values`, on the device of `array`."""
    return to_device(values, device_of(array))


def to_numpy(array: Any) -> Array:
    return array if isinstance(array, np.ndarray) else np.asarray(array.cpu().numpy())


def widened(array: Any) -> Array:
    """In fp32."""
    result: Array = array.astype(F32, copy=False) if isinstance(array, np.ndarray) else array.float()
    return result


def zeros(shape: Sequence[int], like: Any) -> Array:
    """Of the dtype of `like`, and on its device."""
    result: Array = np.zeros(shape, like.dtype) if isinstance(like, np.ndarray) else like.new_zeros(tuple(shape))
    return result


def join(arrays: Sequence[Array], axis: int = 0) -> Array:
    joined: Array = namespace(arrays[0]).concatenate(arrays, axis=axis)
    return joined


def split_columns(array: Array, cuts: Sequence[int]) -> list[Array]:
    """Views of the runs between `cuts` of the last axis."""
    return [array[..., start:end] for start, end in itertools.pairwise([0, *cuts, array.shape[-1]])]


def repeat(array: Array, times: int, axis: int) -> Array:
    """Each entry along `axis` so many times in a row."""
    return array[(slice(None),) * axis + (beside(array, np.arange(array.shape[axis]).repeat(times)),)]


def take_columns(matrix: Array, columns: Array) -> Array:
    """`matrix[:, columns]`, which numpy would leave in column-major order."""
    return np.take(matrix, columns, axis=1) if isinstance(matrix, np.ndarray) else matrix[:, beside(matrix, columns)]
