"""numpy's .npy files, as lazy tensors."""

from __future__ import annotations

import io
import tokenize
import warnings
from collections.abc import Collection, Sequence

import numpy as np
from numpy.lib import format as npy

from ..common.errors import InputError
from ..storage.location import Location, refuse_failed_download
from ..tensors.dtypes import BF16, FLOATS, DType
from ..tensors.stored import Stored
from ..tensors.tensor import Tensor

_HEADER_BYTES = 4096
_OPAQUE = np.dtype("V2")
"""numpy has no bf16, so TensorRT-LLM saves it as this."""


def npy_header(shape: Sequence[int], dtype: DType) -> bytes:
    stream, stored = io.BytesIO(), _OPAQUE if dtype == BF16 else dtype
    npy.write_array_header_1_0(stream, {"descr": stored.str, "fortran_order": False, "shape": tuple(shape)})
    return stream.getvalue()


def read_npy(file: Location, accepted: Collection[DType] = FLOATS) -> Tensor:
    source = file.open()
    start = source.read(0, _HEADER_BYTES)
    refuse_failed_download(start, source.name)
    stream = io.BytesIO(start)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # numpy remarks on files from Python 2
            read_header = npy.read_array_header_1_0 if npy.read_magic(stream)[0] == 1 else npy.read_array_header_2_0
            shape, column_major, dtype = read_header(stream)
        if min(shape, default=0) < 0:
            raise ValueError
    except (LookupError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError, tokenize.TokenError):
        raise InputError(f"{source.name} does not start as a .npy file does. Download or copy it again.") from None
    dtype = BF16 if dtype == _OPAQUE and list(accepted) == [BF16] else dtype
    if dtype not in accepted or (column_major and len(shape) > 1):
        raise InputError(
            f"{source.name} holds {'column-major ' * column_major}{dtype.str} values. "
            "Save it again as little-endian floats in row-major order."
        )
    return Stored(source, stream.tell(), shape, dtype, file.name.removesuffix(".npy"))
