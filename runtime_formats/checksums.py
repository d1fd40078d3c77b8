"""The checksums that a manifest records for each file."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator

from zlib_ng.zlib_ng import crc32, crc32_combine

from ..tensors.dtypes import U8
from ..tensors.scratch import scratch
from ..tensors.stored import ByteSource


def file_crc32(checksums: Iterable[int], sizes: Iterable[int]) -> str:
    """That of a whole file in eight hex digits, from those of its consecutive parts."""
    whole = 0
    for checksum, size in zip(checksums, sizes, strict=True):
        whole = crc32_combine(whole, checksum, size)
    return f"{whole:08x}"


def crc32_of(source: ByteSource, offset: int = 0, size: int | None = None) -> int:
    """The checksum of a file, or of a range of it."""
    checksum = 0
    for block in _blocks(source, offset, source.size if size is None else offset + size):
        checksum = crc32(block, checksum)
    return checksum


def sha256_of(source: ByteSource) -> str:
    digest = hashlib.sha256()
    for block in _blocks(source, 0, source.size):
        digest.update(block)
    return digest.hexdigest()


def _blocks(source: ByteSource, start: int, end: int) -> Iterator[memoryview]:
    """Each is valid until the next."""
    with scratch((source.block_bytes,), U8) as buffer:
        for at in range(start, end, len(buffer)):
            block = buffer[: end - at].data
            source.read_into(block, at)
            yield block
