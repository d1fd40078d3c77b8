"""The 4-bit tiles of .yalm files, against a reading of their specification one weight at a time."""

import numpy as np
import pytest

from weightcast.common.errors import InputError
from weightcast.quantization.algorithms import quarter_steps
from weightcast.quantization.algorithms.nearest import nearest
from weightcast.quantization.packing.yalm_tiles import Tiles, from_tiles
from weightcast.quantization.schemes import YALM_INT4
from weightcast.quantization.steps import rounding_step
from weightcast.tensors.compose import from_array


def to_tiles(matrix):
    return Tiles(nearest(matrix, YALM_INT4))


def awkward_matrix():
    matrix = np.random.default_rng(0).standard_t(4, (37, 101)).astype(np.float32)
    matrix[1], matrix[2], matrix[3], matrix[4] = 0, np.abs(matrix[2]), -np.abs(matrix[3]), 0.3
    matrix[5:12] *= np.float32(10) ** np.array([-40, -9, -8, -7, -6, -3, 1], np.float32)[:, None]
    return matrix


def by_the_specification(tiles, row, column):
    block = tiles[row // 16, column // 32 * 288 :][:288].tolist()
    r, c = row % 16, column % 32
    code = block[c // 8 * 64 + 4 * r + c % 4] >> (c // 4 % 2 * 4) & 15
    grid = block[256 + 2 * r] + 256 * block[257 + 2 * r]
    return 2.0 ** ((grid >> 11) - 26) * (1 + (grid >> 6 & 31) / 32) * (code - (grid & 63) / 4)


def test_every_weight_is_within_half_a_step_and_where_the_specification_says():
    matrix = awkward_matrix()
    tiles = to_tiles(from_array(matrix)).numpy()
    restored = from_tiles(from_array(tiles), *matrix.shape)
    assert restored.numpy().tolist() == [[by_the_specification(tiles, r, c) for c in range(101)] for r in range(37)]
    steps = rounding_step(restored).numpy()
    assert (np.abs(restored.numpy() - matrix) <= steps * 0.50001).all()
    assert (steps <= np.maximum(np.abs(matrix).max(axis=1, keepdims=True) * 2 / 13, 2**-25)).all()
    assert not restored.numpy()[1].any()


def test_numpy_gives_the_bits_of_c(monkeypatch):
    tiles = to_tiles(from_array(awkward_matrix()))
    in_c = tiles.numpy()
    assert quarter_steps._round_in_c
    monkeypatch.setattr(quarter_steps, "_round_in_c", None)
    np.testing.assert_array_equal(tiles.numpy(), in_c)


def test_any_rectangle_is_part_of_the_whole():
    tiles = to_tiles(from_array(awkward_matrix()))
    np.testing.assert_array_equal(tiles[1:3, 300:700].numpy(), tiles.numpy()[1:3, 300:700])
    restored = from_tiles(tiles, 37, 101)
    np.testing.assert_array_equal(restored[15:35, 33:97].numpy(), restored.numpy()[15:35, 33:97])


def test_it_rounds_a_tenth_closer_than_q4_0():
    from gguf import GGMLQuantizationType, quants

    matrix = np.random.default_rng(1).standard_normal((64, 512), np.float32)
    theirs = quants.dequantize(quants.quantize(matrix, GGMLQuantizationType.Q4_0), GGMLQuantizationType.Q4_0)
    ours = from_tiles(to_tiles(from_array(matrix)), 64, 512).numpy()
    assert np.linalg.norm(ours - matrix) < 0.9 * np.linalg.norm(theirs - matrix)


@pytest.mark.parametrize("size", [2e3, 3e38])
@pytest.mark.parametrize("in_c", [True, False])
def test_weights_beyond_the_largest_scale_are_refused(monkeypatch, size, in_c):
    if not in_c:
        monkeypatch.setattr(quarter_steps, "_round_in_c", None)
    with pytest.raises(InputError, match=r"huge has .* --quant int8"):
        to_tiles(from_array(np.array([[size, -size]], np.float32), "huge")).numpy()
