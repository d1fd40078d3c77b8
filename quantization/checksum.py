"""The checksum by which `verify` knows that a file holds the very values that GPTQ chose."""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np
from zlib_ng.zlib_ng import crc32

from ..tensors.dtypes import F32, Array

_EXPERT = re.compile(r"(?<=\.experts)\.\d+")


def checksum_key(names: Iterable[str]) -> str:
    """What the manifest calls a stored matrix that holds these canonical ones. A layer's experts share a key."""
    return "+".join(dict.fromkeys(_EXPERT.sub("", name).removesuffix(".weight") for name in names))


def rows_checksum(rows: Array) -> int:
    """The sum of the CRC-32 of each row of fp32 values, since targets fuse matrices and reorder their rows."""
    without_negative_zeros = np.ascontiguousarray(rows + F32.type(0))
    return sum(map(crc32, without_negative_zeros)) % 2**32
