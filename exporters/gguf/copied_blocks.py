"""The stored bytes of a matrix from a GGUF file, found again under the views of the reader and the exporter."""

from __future__ import annotations

from ...quantization.packing.ggml import Decoded
from ...quantization.quantized_tensor import QuantizedTensor
from ...tensors.compose import Joined, concat
from ...tensors.shortening import shortened
from ...tensors.tensor import Slice, Taken, Tensor

Found = tuple[Tensor, Decoded]
"""Rows of whole blocks, and one of the tensors that they come from, which gives their type."""


def blocks_under(view: Tensor) -> Found | None:
    """None unless each row of `view` is whole blocks of one type, as they are stored."""
    view = shortened(view)
    if isinstance(view, QuantizedTensor) and view.decoded:
        view = view.decoded
    if isinstance(view, Decoded):
        return view.stored.reshape(view.stored.rows, view.stored.columns), view
    if isinstance(view, Joined):
        parts = list(filter(None, map(blocks_under, view.parts)))
        if len(parts) < len(view.parts) or len({source.name for _, source in parts}) > 1:
            return None
        return concat([blocks for blocks, _ in parts], view.axis), parts[0][1]
    if not isinstance(view, Slice | Taken) or not (found := blocks_under(view.parent)):
        return None
    blocks, source = found
    if isinstance(view, Taken):
        return blocks.take(view.order), source
    if view.column % source.values or view.columns % source.values:
        return None
    left, width = (count // source.values * source.block_size for count in (view.column, view.columns))
    return blocks[view.row : view.row + view.rows, left : left + width], source
