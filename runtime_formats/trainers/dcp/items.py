"""The items of `.distcp` files, each of which is a whole torch zip of one box or one object."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ....common.errors import InputError, UnsupportedError
from ....tensors.dtypes import DType
from ....tensors.stored import ByteSource
from ....tensors.tensor import Tensor
from ...torch.archive import ZIP_MAGIC, Span
from ...torch.reader import read_torch_bytes
from ...torch.view import View
from ..boxes import NOT_ONE_SAVE, Shape

_END_BYTES = 1024
"""What a zip of one tensor has before its values fits in this, and so does what it has after them."""
_OPEN_BOXES = 2048


class _ItemBytes(Span):
    """Keeps its two ends, so that opening it takes two reads and not a dozen: on S3, each is a request."""

    def __init__(self, file: ByteSource, offset: int, length: int) -> None:
        super().__init__(file, length)
        self.start = offset
        end = min(length, _END_BYTES)
        self._ends = {place: file.read(offset + place, end) for place in {0, length - end}}

    def read_into(self, out: memoryview, offset: int) -> None:
        for place, data in self._ends.items():
            if place <= offset <= place + len(data) - len(out):
                out[:] = data[offset - place : offset - place + len(out)]
                return
        super().read_into(out, offset)


def read_item(file: ByteSource, offset: int, length: int) -> Any:
    item = _ItemBytes(file, offset, length)
    start = item.read(0, 9)
    if start[8:] == b"{" and not start.startswith(ZIP_MAGIC):
        raise UnsupportedError(
            f"{file.name} holds safetensors in place of torch's own items, which weightcast does not read. "
            "Save the checkpoint again with the default serialization_format, or with HuggingFaceStorageWriter."
        )
    if not start.startswith(ZIP_MAGIC):
        raise InputError(f"{file.name} has no item at byte {offset:,}, where its metadata puts one. {NOT_ONE_SAVE}")
    return read_torch_bytes(item)


def open_box(name: str, dtype: DType, boxes: Sequence[tuple[ByteSource, int, int, Shape]], index: int) -> Tensor:
    """`boxes` has the file, offset, length and shape of each box of one tensor."""
    return _open_box(name, dtype, *boxes[index])


@functools.lru_cache(_OPEN_BOXES)
def _open_box(name: str, dtype: DType, file: ByteSource, offset: int, length: int, shape: Shape) -> Tensor:
    tensor = read_item(file, offset, length)
    if not isinstance(tensor, View) or (tensor.shape, tensor.dtype) != (shape, dtype):
        raise InputError(f"{file.name} does not hold the part of {name} that its metadata describes. {NOT_ONE_SAVE}")
    tensor.christen(name)
    return tensor
