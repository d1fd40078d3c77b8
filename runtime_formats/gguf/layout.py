"""The numbers and names that the format fixes."""

from __future__ import annotations

import re

import numpy as np

from ...tensors.dtypes import BF16, F16, F32, F64, I32, DType

MAGIC = b"GGUF"
VERSION = 3
ALIGNMENT = 32
STRING, ARRAY = 8, 9
NUMBERS: dict[int, DType] = {
    number: np.dtype(code)
    for number, code in enumerate(("u1", "i1", "<u2", "<i2", "<u4", "<i4", "<f4", "?", "", "", "<u8", "<i8", "<f8"))
    if code
}
"""The other types that a key's value can have."""
PLAIN_TENSORS: dict[int, DType] = {0: F32, 1: F16, 26: I32, 28: F64, 30: BF16}
"""The types of tensors that are not in blocks."""

PART_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.DOTALL | re.ASCII)


def part_name(stem: str, number: int, count: int) -> str:
    """llama.cpp finds the parts of a split model by these names alone. They count from 1."""
    return f"{stem}-{number:05}-of-{count:05}.gguf"


def stem_of(name: str) -> str:
    """A model's name, from that of its file or of one of its parts."""
    return part["stem"] if (part := PART_NAME.fullmatch(name)) else name.removesuffix(".gguf")


def projector_name(stem: str) -> str:
    """llama.cpp and the programs built on it know a projector by this word in its name."""
    return f"mmproj-{stem}.gguf"


def draft_name(stem: str) -> str:
    """Likewise for a draft layer in a file of its own."""
    return f"mtp-{stem}.gguf"
