"""ggml's block types, against the gguf package. tests/exporters/gguf has llama.cpp itself as the judge."""

from dataclasses import replace
from functools import partial

import gguf
import numpy as np
import pytest

from weightcast.common.errors import InputError
from weightcast.quantization.algorithms.nearest import nearest
from weightcast.quantization.packing.ggml import BLOCK_TYPES, BY_GRID, Blocks, from_blocks
from weightcast.quantization.schemes import Q4_0, Q8_0
from weightcast.quantization.views import as_quantized
from weightcast.tensors import kernels
from weightcast.tensors.compose import from_array
from weightcast.tensors.dtypes import BF16, F16, F32, U8
from weightcast.verification.rounding_rules import NEAREST, Judge

WRITTEN = [BY_GRID[Q8_0], BY_GRID[Q4_0]]


def awkward_values():
    """With ties between a peak and its negative, codes halfway between two steps, zeros, and tiny scales."""
    random = np.random.default_rng(0)
    values = random.normal(0, 1, (70, 96)) * 10.0 ** random.uniform(-9, 3, (70, 1))
    values[:8] = random.integers(-4, 5, (8, 96))
    values[8:12] = random.integers(-254, 255, (4, 96)) / 2
    values[8:12, ::32] = 127
    values[12] = 0
    return values


@pytest.fixture(params=kernels.PATHS)
def every_path(request, monkeypatch):
    for name in ("decode_blocks", "ggml_nearest", "move_bits"):
        monkeypatch.setattr(kernels, name, partial(getattr(kernels, name), path=request.param))


@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: kind.name)
def test_any_bytes_decode_as_the_gguf_package_has_it_and_are_packed_again(kind, every_path):
    named = gguf.GGMLQuantizationType[kind.name]
    assert (kind.number, kind.values, kind.nbytes) == (named, *gguf.GGML_QUANT_SIZES[named])
    stored = np.random.default_rng(1).integers(0, 256, (900, kind.nbytes), U8)
    if kind.name == "NVFP4":  # Its scales have no sign, and no NaN.
        stored[:, :4] %= 0x7F
    with np.errstate(all="ignore"):
        stored = stored[np.isfinite(gguf.dequantize(stored, named)).all(axis=1)][:600].reshape(200, -1)
    values, read = gguf.dequantize(stored, named), from_blocks(from_array(stored), kind.number)
    np.testing.assert_array_equal(read.numpy(), values)
    by_the_grid = replace(read)
    assert read.decoded and not by_the_grid.decoded
    np.testing.assert_array_equal(by_the_grid.numpy(), values)
    np.testing.assert_array_equal(Blocks(read).numpy(), stored)
    some_rows = as_quantized(read.take([7, 2, 2]))
    np.testing.assert_array_equal(Blocks(some_rows).numpy(), stored[[7, 2, 2]])


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("kind", WRITTEN, ids=lambda kind: kind.name)
def test_rounding_gives_the_bytes_of_the_gguf_package(kind, dtype, every_path):
    values = awkward_values().astype(dtype).reshape(2, 35, 96)
    stored = Blocks(nearest(from_array(values), kind.grid)).numpy()
    np.testing.assert_array_equal(stored, gguf.quantize(values.astype(F32) + 0, gguf.GGMLQuantizationType[kind.name]))
    with pytest.raises(InputError, match=f"huge holds a value too large for {kind.name}"):
        Blocks(nearest(from_array(np.full((1, 32), 1e8, F32), "huge"), kind.grid)).numpy()


@pytest.mark.parametrize("kind", WRITTEN, ids=lambda kind: kind.name)
def test_any_rectangle_can_be_read_and_lies_within_half_a_step(kind):
    values = awkward_values().astype(F32)
    decoded = from_blocks(Blocks(nearest(from_array(values), kind.grid)), kind.number)
    np.testing.assert_array_equal(decoded[3:50, 37:70].numpy(), decoded.numpy()[3:50, 37:70])
    assert Judge(decoded, from_array(values), NEAREST).fault_in(decoded.numpy(), values, 0) is None
