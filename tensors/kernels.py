"""Casts, transposes and quantisation of matrices: in C where it was built, else in numpy, with the same results.

They are our own because numpy and ml_dtypes cast 16-bit floats at a fraction of the speed of memory, and need a second
pass to notice an overflow.
"""

from __future__ import annotations

import importlib
from types import ModuleType

import ml_dtypes
import numpy as np

from ..common.arithmetic import ceil_div
from .dtypes import BF16, E4M3, E5M2, F16, F32, FLOATS, I8, U8, Array


def load_extension(name: str, package: str | None) -> ModuleType | None:
    """An extension module, or None if weightcast was installed without a compiler."""
    try:
        return importlib.import_module(name, package)
    except ImportError:
        return None


native = load_extension("._kernels", __package__)
_FORMATS = {F32: 0, F16: 1, BF16: 2, E5M2: 3, E4M3: 4}
_KINDS_OF_CODES, _INDICES = {U8: 0, I8: 1, F32: 2}, 3
_BYTES = np.arange(256, dtype=U8)
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}

PATHS: tuple[str, ...] = (*(native.PATHS if native else ()), "numpy")
"""The implementations that can run here, fastest first."""


def bits(array: Array) -> Array:
    """The same memory as unsigned integers, since bf16 and fp8 cannot pass through the buffer protocol."""
    return array.view(_UNSIGNED[array.itemsize])


def convert(source: Array, target: Array, path: str = PATHS[0]) -> bool:
    """Round `source` to nearest even into `target`, and return whether every result is finite."""
    if native and path != "numpy" and source.dtype in _FORMATS and target.dtype in _FORMATS:
        formats = _FORMATS[source.dtype], _FORMATS[target.dtype]
        return bool(native.convert(PATHS.index(path), bits(source), formats[0], bits(target), formats[1]))
    if source.dtype != target.dtype and source.dtype in _FORMATS:
        source = source.astype(F32, copy=False)  # ml_dtypes has no direct cast between some of its types
    with np.errstate(all="ignore"):
        np.copyto(target, source, casting="unsafe")
    return is_finite(target, path)


def is_finite(values: Array, path: str = PATHS[0]) -> bool:
    if native and path != "numpy" and values.dtype in _FORMATS:
        return bool(native.is_finite(PATHS.index(path), bits(values), _FORMATS[values.dtype]))
    with np.errstate(all="ignore"):
        return values.dtype not in FLOATS or bool(np.isfinite(values).all())


def transpose(source: Array, target: Array) -> None:
    if native:
        native.transpose(bits(source), bits(target))
    else:
        np.copyto(bits(target), bits(source).T)


def peaks(source: Array, group: int, path: str = PATHS[0]) -> Array:
    """The largest magnitude in each `group` of columns of an fp32, fp16 or bf16 matrix, as fp32."""
    if native and path != "numpy":
        found = np.empty((len(source), ceil_div(source.shape[1], group)), source.dtype)
        native.peaks(PATHS.index(path), bits(source), _FORMATS[source.dtype], group, bits(found))
        return found.astype(F32)
    return np.maximum.reduceat(np.abs(source.astype(F32)), range(0, source.shape[1], group), axis=1)


def quantize(source: Array, group: int, scales: Array, target: Array, path: str = PATHS[0]) -> None:
    """Divide each `group` of columns by its scale, and round to `target`'s int8 or e4m3, which the result must fit."""
    fp8 = target.dtype == E4M3
    if native and path != "numpy":
        native.quantize(PATHS.index(path), bits(source), _FORMATS[source.dtype], group, scales, bits(target), fp8)
    else:
        quotients = source.astype(F32) / scales.repeat(group, axis=1)[:, : source.shape[1]]
        convert(quotients if fp8 else np.rint(quotients), target, path)


def nvfp4(source: Array, global_scale: float, target: Array, path: str = PATHS[0]) -> None:
    """Round groups of 16 columns as ModelOpt does. An e4m3 `target` gets their scales; a byte one, codes in pairs."""
    wants_codes = target.dtype != E4M3
    if native and path != "numpy":
        native.nvfp4(PATHS.index(path), bits(source), _FORMATS[source.dtype], global_scale, bits(target), wants_codes)
        return
    wanted = peaks(source, 16, path) / (6 * np.float32(global_scale))
    scales = np.clip(np.where(wanted == 0, 1, wanted), 2.0**-9, 448).astype(E4M3)
    if not wants_codes:
        target[...] = scales
        return
    quotients = source.astype(F32) / (scales.astype(F32) * np.float32(global_scale)).repeat(16, axis=1)
    codes = bits(np.minimum(np.abs(quotients), 6).astype(ml_dtypes.float4_e2m1fn)) + 8 * (quotients < 0)
    target[...] = codes[:, ::2] + 16 * codes[:, 1::2]


def ggml_nearest(source: Array, code_bits: int, path: str = PATHS[0]) -> tuple[Array, Array, bool]:
    """Round a contiguous matrix as ggml does to Q8_0 or Q4_0. Returns (codes, fp16 scales, whether they fit)."""
    codes, scales = np.empty(source.shape, I8), np.empty((len(source), source.shape[1] // 32), F16)
    if native and path != "numpy":
        arguments = bits(source), _FORMATS[source.dtype], code_bits, codes, bits(scales)
        return codes, scales, bool(native.ggml_nearest(PATHS.index(path), *arguments))
    import gguf

    with np.errstate(all="ignore"):  # Adding 0 turns -0 into 0.
        blocks = gguf.quantize(source.astype(F32) + F32.type(0), gguf.GGMLQuantizationType[f"Q{code_bits}_0"])
    blocks = blocks.reshape(*scales.shape, -1)
    scales[...], packed = blocks[..., :2].view(F16)[..., 0], blocks[..., 2:]
    unpacked = packed if code_bits == 8 else np.concatenate([packed & 15, packed >> 4], axis=-1) - U8.type(8)
    return unpacked.view(I8).reshape(source.shape), scales, is_finite(scales, path)


def decode_blocks(name: str, blocks: Array, values: Array, path: str = PATHS[0]) -> None:
    """From a contiguous matrix of ggml's blocks of the type `name` to one of fp32."""
    if native and path != "numpy" and native.decode_blocks(PATHS.index(path), name, blocks, values):
        return
    import gguf

    with np.errstate(all="ignore"):
        values[...] = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])


def move_bits(source: Array, target: Array, moves: Array, path: str = PATHS[0]) -> None:
    """In each row of two byte matrices, OR some bits of `source` into `target`. Whole bytes are copied.

    A move is (first byte in source, lowest bit there, the same two in target, number of bytes, number of bits).
    """
    if native and path != "numpy":
        native.move_bits(source, target, moves)
        return
    for first, shift, start, place, count, width in moves.tolist():
        kept = target[:, start : start + count] if width < 8 else 0
        target[:, start : start + count] = kept | (source[:, first : first + count] >> shift & 2**width - 1) << place


def split_nibbles(source: Array, run: int, path: str = PATHS[0]) -> Array:
    """A byte for each nibble of a contiguous byte matrix: the low ones of `run` bytes (1 or 4), then their high."""
    target = np.empty((len(source), 2 * source.shape[1]), U8)
    if native and path != "numpy":
        native.split_nibbles(source, target, run)
    else:
        runs = source.reshape(-1, 1, run)
        np.concatenate([runs & 15, runs >> 4], axis=1, out=target.reshape(-1, 2, run))
    return target


def add_product(out: Array, left: Array, right: Array, lanes: int = 16) -> None:
    """out += left @ right for contiguous fp32 matrices, summing the rounded products in order.

    `lanes` bounds the width of the vectors that C may use. With none, numpy does the work.
    """
    if native and lanes:
        native.add_product(out, left, right, lanes)
        return
    sums = np.zeros_like(out)
    for column, row in zip(left.T, right, strict=True):
        sums += column[:, None] * row
    out += sums


def dequantize(
    codes: Array, levels: Array | None, groups: Array, zeros: Array, scales: Array, target: Array, path: str = PATHS[0]
) -> None:
    """(level - zero) * scale, in fp32. `groups` says which zero and scale each column takes.

    A code is a byte or an fp32 number. It is its own level, unless there are `levels` for it to index.
    """
    if codes.dtype not in _KINDS_OF_CODES:  # fp8
        codes, levels = bits(codes), _BYTES.view(codes.dtype).astype(F32)
    if native and path != "numpy":
        kind, table = _KINDS_OF_CODES[codes.dtype], np.empty((1, 256), F32)
        if levels is not None:
            kind, table = _INDICES, levels.take(_BYTES[None], mode="clip")
        by_column = np.asarray(groups, np.int64)[None]
        native.dequantize(PATHS.index(path), kind, bits(codes), by_column, table, zeros, scales, bits(target))
        return
    values = codes if levels is None else levels.take(codes, mode="clip")
    with np.errstate(over="ignore", invalid="ignore"):
        np.multiply(values - zeros[:, groups], scales[:, groups], out=target)


def read_rows(descriptor: int, target: Array, offset: int, stride: int) -> int:
    """Fill leading rows of `target` from every `stride` bytes of a file, and return how many: maybe none."""
    read = getattr(native, "read_rows", None)
    return int(read(descriptor, target, offset, stride)) if read else 0
