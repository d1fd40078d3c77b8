"""The element types of weights, as numpy dtypes, and the names that users give them."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

F64: DType = np.dtype(np.float64)
F32: DType = np.dtype(np.float32)
F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)
E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
I64: DType = np.dtype(np.int64)
I32: DType = np.dtype(np.int32)
I8: DType = np.dtype(np.int8)
U8: DType = np.dtype(np.uint8)

FLOATS = frozenset({F64, F32, F16, BF16, E5M2, E4M3})
BY_NAME = {"fp32": F32, "fp16": F16, "bf16": BF16, "fp8": E5M2}
ALIASES = {
    **dict.fromkeys(("float32", "f32", "float"), "fp32"),
    **dict.fromkeys(("float16", "f16", "half"), "fp16"),
    "bfloat16": "bf16",
}


@functools.cache
def name_of(dtype: DType) -> str:
    """The spelling of `--dtype` where there is one, else numpy's."""
    return next((name for name, known in BY_NAME.items() if known == dtype), dtype.name)


def largest(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).max)
