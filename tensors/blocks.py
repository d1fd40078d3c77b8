"""ggml's block types, in which each run of a row has its own scale: lazy tensors that decode and encode them.

The types of the most common files have C kernels. The `gguf` package, some twenty times slower, does the others.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..common.arithmetic import ceil_div
from ..common.errors import InputError
from . import kernels
from .dtypes import BF16, F16, F32, U8, Array
from .quantized import OnGrid
from .scratch import scratch
from .tensor import Tensor


class BlockType(NamedTuple):
    name: str
    number: int
    """By which a GGUF file names it."""
    values: int
    nbytes: int


Q4_0 = BlockType("Q4_0", 2, 32, 18)
Q8_0 = BlockType("Q8_0", 8, 32, 34)
WITH_KERNELS = (
    Q4_0,
    Q8_0,
    BlockType("Q5_0", 6, 32, 22),
    BlockType("Q4_K", 12, 256, 144),
    BlockType("Q5_K", 13, 256, 176),
    BlockType("Q6_K", 14, 256, 210),
)
STEPS_TO_PEAK = {Q8_0: 127, Q4_0: 8}
"""The types that are rounded to the nearest step. The others are fitted by a search, which promises no bound."""
_LEAST_HALF = 2.0**-24
_SOURCE_FORMATS = (F32, F16, BF16)
"""In the order of `enum wc_format`."""

_native = kernels.load_extension("._kernels", __package__)


def block_type(number: int) -> BlockType | None:
    """None unless it can be decoded."""
    if known := next((kind for kind in WITH_KERNELS if kind.number == number), None):
        return known
    import gguf

    try:
        named = gguf.GGMLQuantizationType(number)
        kind = BlockType(named.name, number, *gguf.GGML_QUANT_SIZES[named])
        gguf.dequantize(np.zeros(kind.nbytes, U8), named)
    except (ValueError, NotImplementedError):
        return None
    return kind


def decode(kind: BlockType, blocks: Array, values: Array, path: str = kernels.PATHS[0]) -> None:
    """From a contiguous matrix of bytes to one of fp32."""
    if _native and path != "numpy" and _native.decode_blocks(kernels.PATHS.index(path), kind.name, blocks, values):
        return
    import gguf

    with np.errstate(all="ignore"):
        values[...] = gguf.dequantize(blocks, gguf.GGMLQuantizationType(kind.number))


def encode(kind: BlockType, values: Array, blocks: Array, path: str = kernels.PATHS[0]) -> bool:
    """From a contiguous matrix of floats to Q8_0 or Q4_0. Returns whether every scale fits fp16."""
    if _native and path != "numpy":
        source = kernels.bits(values), _SOURCE_FORMATS.index(values.dtype)
        return bool(_native.encode_blocks(kernels.PATHS.index(path), kind.name, *source, blocks))
    import gguf

    with np.errstate(all="ignore"):
        blocks[...] = gguf.quantize(values.astype(F32) + np.float32(0), gguf.GGMLQuantizationType(kind.number))  # no -0
    return kernels.is_finite(blocks.reshape(-1, kind.nbytes)[:, :2].view(F16), path)


class Decoded(OnGrid):
    """The values that a tensor of bytes stands for. They are exact only in fp32."""

    unchecked = True
    coarsest = 1.0  # The steps already go by each block's own peak.

    def __init__(self, blocks: Tensor, kind: BlockType) -> None:
        super().__init__((*blocks.shape[:-1], blocks.shape[-1] // kind.nbytes * kind.values), F32, [blocks])
        self.blocks_stored, self.kind = blocks, kind

    def produce(self, row: int, column: int, out: Array) -> None:
        kind, width = self.kind, out.shape[1]
        first, skipped = divmod(column, kind.values)
        count = ceil_div(column + width, kind.values) - first
        with scratch((len(out), count * kind.nbytes), U8) as blocks:
            self.blocks_stored.read_into(blocks, row, first * kind.nbytes)
            if count * kind.values == width and out.flags.aligned:
                return self._fill(blocks, out)
            with scratch((len(out), count * kind.values), F32) as whole_blocks:
                self._fill(blocks, whole_blocks)
                out[...] = whole_blocks[:, skipped : skipped + width]

    def _fill(self, blocks: Array, out: Array) -> None:
        decode(self.kind, blocks, out)

    def steps(self) -> Tensor:
        return _Steps(self.blocks_stored, self.kind)


class _Steps(Decoded):
    """Twice as far as rounding can have moved each value, for the types of `STEPS_TO_PEAK`.

    It goes by a block's peak and not by its scale, so that a needlessly large scale excuses nothing.
    """

    def _fill(self, blocks: Array, out: Array) -> None:
        super()._fill(blocks, out)
        values, to_peak = out.reshape(-1, self.kind.values), STEPS_TO_PEAK[self.kind]
        step = np.abs(values).max(axis=1, keepdims=True) / to_peak
        # Q4_0 reaches eight steps to one side and seven to the other, where it cuts values off.
        may_be_cut = np.abs(values) > 6.5 * step if self.kind == Q4_0 else False
        values[...] = step * (1 + 2.0**-9) * (1 + may_be_cut) + to_peak * _LEAST_HALF


class Encoded(Tensor):
    """The bytes of a matrix, or of a stack of them, in Q8_0 or Q4_0. Its rows must be whole blocks."""

    def __init__(self, matrix: Tensor, kind: BlockType) -> None:
        super().__init__((*matrix.shape[:-1], matrix.columns // kind.values * kind.nbytes), U8, [matrix])
        self.matrix, self.kind = matrix, kind

    def produce(self, row: int, column: int, out: Array) -> None:
        if out.shape[1] == self.columns:
            return self._fill(row, out)
        with scratch((len(out), self.columns), U8) as whole_rows:
            self._fill(row, whole_rows)
            out[...] = whole_rows[:, column : column + out.shape[1]]

    def _fill(self, row: int, out: Array) -> None:
        matrix = self.matrix
        dtype = matrix.dtype if matrix.dtype in _SOURCE_FORMATS else F32
        step = min(len(out), max(1, matrix.block_bytes // (matrix.columns * dtype.itemsize)))
        with scratch((step, matrix.columns), dtype) as buffer:
            for start in range(0, len(out), step):
                values = buffer[: len(out) - start]
                matrix.read_into(values, row + start)
                if not encode(self.kind, values, out[start : start + step]):
                    raise InputError(
                        f"{self.label} holds a value too large for {self.kind.name}, whose scales are fp16. "
                        "Leave out --quant, and use --dtype bf16."
                    )
