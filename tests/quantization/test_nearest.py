"""Rounding to nearest, and dequantising, against the same arithmetic on whole arrays."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from weightcast.common.errors import InputError
from weightcast.quantization.algorithms.nearest import nearest
from weightcast.quantization.grid import FP8, Grid
from weightcast.quantization.packing.bit_fields import pack_int4, unpack_int4
from weightcast.quantization.quantized_tensor import QuantizedTensor
from weightcast.quantization.schemes import SCHEMES as NAMED
from weightcast.quantization.steps import rounding_step
from weightcast.tensors import kernels
from weightcast.tensors.compose import concat, from_array, split
from weightcast.tensors.dtypes import BF16, E4M3, F16, F32, F64, I8

SCHEMES = [("int8", 64), ("int8", None), ("int4-group", 128), ("fp8", None), ("fp8", 100)]


def weights(dtype=F32, shape=(14, 1100)):
    rng = np.random.default_rng(0)
    values = rng.standard_normal(shape) * np.exp(rng.uniform(-9, 2, shape))
    values[3] = 0
    return values.astype(dtype)


def small_blocks(values):
    tensor = from_array(values)
    tensor.block_bytes = 9000
    return tensor


def rounded(matrix, scheme, group):
    return nearest(matrix, replace(NAMED[scheme].weights, columns=group, signed_scales=False))


def expected(values, scheme, group):
    limit, floor = {"int8": (127, 2.0**-126), "int4-group": (7, 2.0**-126), "fp8": (448, 1 / (448 * 512))}[scheme]
    groups = np.split(values.astype(F32), range(group, values.shape[1], group) if group else [], axis=1)
    scales = [np.maximum(np.abs(part).max(1, keepdims=True) / np.float32(limit), np.float32(floor)) for part in groups]
    quotients = np.hstack([part / scale for part, scale in zip(groups, scales, strict=True)])
    stored = quotients.astype(E4M3) if scheme == "fp8" else np.rint(quotients).astype(I8)
    return stored, np.hstack(scales)


@pytest.mark.parametrize("dtype", [F32, F16, BF16, F64], ids=str)
@pytest.mark.parametrize(("scheme", "group"), SCHEMES)
def test_values_and_scales(scheme, group, dtype):
    source = weights(dtype)
    found = rounded(small_blocks(source), scheme, group)
    wanted_values, wanted_scales = expected(source, scheme, group)
    assert found.codes.numpy().tobytes() == wanted_values.tobytes()
    np.testing.assert_array_equal(found.scales.numpy(), wanted_scales, strict=True)


@pytest.mark.parametrize(("scheme", "group"), SCHEMES)
def test_a_slice_keeps_the_scales_of_the_whole_row(scheme, group):
    restored = rounded(small_blocks(weights()), scheme, group)
    values = restored.codes
    for tensor, (left, right) in itertools.product([values, restored], [(0, 550), (130, 135), (256, 512), (99, 1100)]):
        assert tensor[5:12, left:right].numpy().tobytes() == tensor.numpy()[5:12, left:right].tobytes()


@pytest.mark.parametrize("path", kernels.PATHS)
@pytest.mark.parametrize(("dtype", "limit"), [(E4M3, 448), (I8, 127)], ids=["fp8", "int8"])
def test_every_path_rounds_ties_and_their_neighbours_alike(path, dtype, limit):
    halves = np.arange(1 << 16, dtype=np.uint16).view(F16).astype(F32)
    halves = halves[np.abs(halves) <= limit]
    source = np.stack([halves, np.nextafter(halves, np.inf), np.nextafter(halves, -np.inf)])
    target = np.empty(source.shape, dtype)
    kernels.quantize(source, source.shape[1], np.ones((3, 1), F32), target, path)
    assert target.tobytes() == (source if dtype == E4M3 else np.rint(source)).astype(dtype).tobytes()


@pytest.mark.parametrize("path", kernels.PATHS)
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_every_path_gives_the_same_groups(path, dtype):
    source = weights(dtype)[:, 1:]
    wanted_values, wanted_scales = expected(source, "int8", 100)
    scales = np.maximum(kernels.peaks(source, 100, path) / 127, 2.0**-126)
    values = np.empty(source.shape, I8)
    kernels.quantize(source, 100, scales, values, path)
    np.testing.assert_array_equal(scales, wanted_scales)
    np.testing.assert_array_equal(values, wanted_values)


@pytest.mark.parametrize("path", kernels.PATHS)
def test_every_path_takes_each_columns_own_zero_and_scale(path):
    codes, target = np.array([[0, 255, 7], [3, 4, 5]], np.uint8), np.empty((2, 3), F32)
    zeros, scales = np.array([[8, 1], [0, 2]], F32), np.array([[0.5, 2], [-1, 3]], F32)
    kernels.dequantize(codes, None, np.array([1, 0, 1]), zeros, scales, target, path)
    assert target.tolist() == [[-2, 123.5, 12], [3, -4, 9]]


@pytest.mark.parametrize("path", kernels.PATHS)
@pytest.mark.parametrize(
    ("dtype", "levels"), [("u1", None), ("i1", None), ("f4", None), ("u1", np.arange(-8, 8, dtype=F32))]
)
def test_every_path_dequantises_every_kind_of_code(path, dtype, levels):
    random, groups = np.random.default_rng(0), np.arange(5, 105) // 37
    codes = random.integers(-128, 128, (4, 100)).astype(dtype)
    zeros, scales = random.standard_normal((2, 4, 3), F32)
    target = np.empty((4, 100), F32)
    kernels.dequantize(codes, levels, groups, zeros, scales, target, path)
    values = codes if levels is None else levels[codes.clip(max=15)]
    np.testing.assert_array_equal(target, (values - zeros[:, groups]) * scales[:, groups])


@pytest.mark.parametrize("path", kernels.PATHS)
def test_every_path_splits_nibbles_in_runs(path):
    packed = np.tile(np.array([0x10, 0x32, 0x54, 0xF6], np.uint8), (2, 19))
    assert kernels.split_nibbles(packed, 1, path).tolist() == [[0, 1, 2, 3, 4, 5, 6, 15] * 19] * 2
    assert kernels.split_nibbles(packed, 4, path).tolist() == [[0, 2, 4, 6, 1, 3, 5, 15] * 19] * 2


def test_int4_pairs_rows_with_the_even_one_in_the_low_nibble():
    values = np.array([[1, -8, 7], [-1, 7, -8], [0, 2, -3], [5, -6, 4]], I8)
    packed = pack_int4(from_array(values))
    assert packed.dtype == I8
    assert packed.numpy().view(np.uint8).tolist() == [[0xF1, 0x78, 0x87], [0x50, 0xA2, 0x4D]]
    for top, bottom in itertools.combinations(range(5), 2):
        np.testing.assert_array_equal(unpack_int4(packed)[top:bottom, 1:].numpy(), values[top:bottom, 1:])


def test_blocks_of_rows_share_a_scale():
    values = weights().astype(E4M3)
    scales = np.random.default_rng(1).random((3, 9), F32)
    wanted = values.astype(F32) * np.kron(scales, np.ones((5, 128), F32))[:14, :1100]
    restored = QuantizedTensor(Grid(FP8, 5, 128), small_blocks(values), from_array(scales))
    np.testing.assert_array_equal(restored.numpy(), wanted)
    np.testing.assert_array_equal(restored[4:11, 120:700].numpy(), wanted[4:11, 120:700])


@pytest.mark.parametrize(("scheme", "group"), SCHEMES)
def test_the_rounding_step_is_a_tight_bound_that_follows_its_element(scheme, group):
    def shuffled(tensor):
        left, right = split(tensor, 2, axis=1)
        return concat([right, from_array(np.ones((2, 550), F32)), left]).take(range(29, -1, -1)).T

    source = from_array(weights())
    restored = shuffled(rounded(source, scheme, group))
    error, step = np.abs(restored.numpy() - shuffled(source).numpy()), rounding_step(restored).numpy()
    assert (error <= 0.5001 * step).all()
    assert (error > 0.49 * step).any()
    assert not step[:, 14:16].any()
    assert rounding_step(shuffled(source)) is None


def test_a_computed_infinity_is_refused():
    scales = rounded(from_array(weights(), "Tensor w").map(lambda x: x + np.inf), "int8", 64).scales
    with pytest.raises(InputError, match="Tensor w holds infinity"):
        scales.numpy()
