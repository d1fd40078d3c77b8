"""ggml's block types, against the gguf package. tests/exporters/gguf has llama.cpp itself as the judge."""

import gguf
import numpy as np
import pytest

from weightcast.common.errors import InputError
from weightcast.tensors import blocks, kernels
from weightcast.tensors.compose import from_array
from weightcast.tensors.dtypes import BF16, F16, F32, U8

WRITTEN = [blocks.Q8_0, blocks.Q4_0]


def awkward_values():
    """With ties between a peak and its negative, codes halfway between two steps, zeros, and tiny scales."""
    random = np.random.default_rng(0)
    values = random.normal(0, 1, (70, 96)) * 10.0 ** random.uniform(-9, 3, (70, 1))
    values[:8] = random.integers(-4, 5, (8, 96))
    values[8:12] = random.integers(-254, 255, (4, 96)) / 2
    values[8:12, ::32] = 127
    values[12] = 0
    return values


@pytest.mark.parametrize("path", kernels.PATHS)
@pytest.mark.parametrize("kind", blocks.WITH_KERNELS, ids=lambda kind: kind.name)
def test_any_bytes_decode_as_the_gguf_package_has_it(kind, path):
    named = gguf.GGMLQuantizationType[kind.name]
    assert kind[1:] == (named, *gguf.GGML_QUANT_SIZES[named])
    stored = np.random.default_rng(1).integers(0, 256, (300, 3 * kind.nbytes), U8)
    values = np.empty((300, 3 * kind.values), F32)
    blocks.decode(kind, stored, values, path)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(values, gguf.dequantize(stored, named))


@pytest.mark.parametrize("path", kernels.PATHS)
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("kind", WRITTEN, ids=lambda kind: kind.name)
def test_encoding_gives_the_bytes_of_the_gguf_package(kind, dtype, path):
    values, stored = awkward_values().astype(dtype), np.empty((70, 3 * kind.nbytes), U8)
    assert blocks.encode(kind, values, stored, path)
    np.testing.assert_array_equal(stored, gguf.quantize(values.astype(F32) + 0, gguf.GGMLQuantizationType[kind.name]))
    assert not blocks.encode(kind, np.full((70, 96), 1e8, F32), stored, path)


@pytest.mark.parametrize("kind", WRITTEN, ids=lambda kind: kind.name)
def test_any_rectangle_can_be_read_and_lies_within_half_a_step(kind):
    values = awkward_values().astype(F32)
    decoded = blocks.Decoded(blocks.Encoded(from_array(values), kind), kind)
    np.testing.assert_array_equal(decoded[3:50, 37:70].numpy(), decoded.numpy()[3:50, 37:70])
    assert (np.abs(decoded.numpy() - values) <= decoded.steps().numpy() / 2 + np.abs(values) * 2**-9).all()


def test_a_scale_that_overflows_is_refused():
    with pytest.raises(InputError, match="huge holds a value too large for Q8_0"):
        blocks.Encoded(from_array(np.full((1, 32), 1e8, F32), "huge"), blocks.Q8_0).numpy()
