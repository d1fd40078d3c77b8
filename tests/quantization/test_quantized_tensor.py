"""The quantised tensor, its views, and the schemes with shared scales, against arithmetic on whole arrays."""

import pickle

import ml_dtypes
import numpy as np
import pytest

from weightcast.quantization.algorithms.nearest import nearest
from weightcast.quantization.conversion import convert
from weightcast.quantization.grid import FP4, FP8, INT8, UINT4, Codes, Grid
from weightcast.quantization.packing.bit_fields import pack_fields, unpack_fields
from weightcast.quantization.schemes import FP8_ROWS, FP8_TENSOR, MXFP4, NVFP4, SCHEMES
from weightcast.quantization.steps import least_told, rounding_step
from weightcast.quantization.views import as_quantized
from weightcast.tensors import kernels
from weightcast.tensors.compose import concat, from_array, split, stack
from weightcast.tensors.dtypes import BF16, E4M3, F16, F32, I32, U8
from weightcast.tensors.measured import peak_of
from weightcast.tensors.reading import ancestry


def matrix(dtype=F32, shape=(300, 1120), seed=0):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(shape) * np.exp(rng.uniform(-16, 2, (shape[0], 1)))
    values[3] = 0
    tensor = from_array(values.astype(dtype))
    tensor.block_bytes = 50000
    return tensor


SHUFFLED = from_array(np.random.default_rng(0).permutation(1120) // 32)
GRIDS = {
    "fp8-block": SCHEMES["fp8-block"].weights,
    "fp8-static": FP8_TENSOR,
    "nvfp4": NVFP4,
    "gptq": Grid(UINT4, 1, 32, F16, U8),
    "act-order": Grid(Codes(U8, 3), 1, 32, F16, U8),
    "int8": Grid(INT8, scales=BF16),
    "mxfp4": MXFP4,
    "fp8-block-bf16": Grid(FP8, 32, 64, BF16),
    "fp8-static-bf16": Grid(FP8, None, None, BF16),
}


def on_grid(name, source):
    return nearest(source, GRIDS[name], order=SHUFFLED if name == "act-order" else None)


@pytest.mark.parametrize("name", GRIDS)
def test_no_value_moves_by_more_than_half_a_step(name):
    source = matrix()
    rounded = on_grid(name, source)
    values, step = rounded.numpy(), rounding_step(rounded).numpy()
    error = np.abs(values - source.numpy())
    lost = least_told(rounded.grid) * rounded.tensor_scale.numpy().item() if name == "nvfp4" else 0
    assert (error <= 0.5001 * step + lost).all()
    assert (error > 0.49 * step).any()
    assert np.linalg.norm(error) < 0.25 * np.linalg.norm(source.numpy())
    np.testing.assert_array_equal(rounded[100:270, 37:1001].numpy(), values[100:270, 37:1001])


@pytest.mark.parametrize("name", GRIDS)
def test_codes_survive_slicing_and_joining_between_groups(name):
    whole = on_grid(name, matrix())
    halves = split(whole, [512, 608], axis=1)
    views = [whole[7:200, 128:640], concat([whole[150:], whole[:20]]).take([9, 160, 3]), stack([whole, whole])[1]]
    if whole.scales.columns > 1 and not whole.order:
        views.append(concat(halves, axis=1))
        assert as_quantized(whole[:, 5:]) is None
    for view in views:
        np.testing.assert_array_equal(as_quantized(view).numpy(), view.numpy())
    for lost in (whole.astype(BF16), whole.T, whole.map(np.negative), concat([whole, matrix()])):
        assert as_quantized(lost) is None


@pytest.mark.parametrize(
    ("name", "finer"),
    [
        ("gptq", Grid(UINT4, 1, 8)),
        ("int8", Grid(INT8, 1, 160)),
        ("fp8-static", FP8_ROWS),
        ("fp8-block", Grid(FP8, 1, 32)),
    ],
)
def test_a_conversion_to_smaller_blocks_keeps_every_value(name, finer):
    whole = on_grid(name, matrix())
    converted = convert(whole, finer)
    assert converted.scales.shape == (300, 1120 // (finer.columns or 1120))
    np.testing.assert_array_equal(converted.numpy(), whole.numpy())


def test_a_conversion_that_would_change_a_value_is_none():
    one_scale, another = on_grid("fp8-static", matrix()), on_grid("fp8-static", matrix(seed=1))
    assert convert(as_quantized(concat([one_scale, one_scale])), FP8_TENSOR).scales.shape == (1, 1)
    assert convert(as_quantized(concat([one_scale, another])), FP8_TENSOR) is None
    assert convert(as_quantized(concat([on_grid("nvfp4", matrix(seed=n)) for n in (0, 1)])), NVFP4) is None
    assert convert(on_grid("fp8-block", matrix()), FP8_ROWS) is None
    assert convert(on_grid("gptq", matrix()), Grid(UINT4, 1, 64)) is None
    assert convert(on_grid("mxfp4", matrix()), Grid(UINT4, 1, 32)) is None


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_fp8_blocks_with_ragged_edges(dtype):
    source = matrix(dtype)
    rounded, values = on_grid("fp8-block", source), source.numpy(F32)
    padded = np.pad(np.abs(values), ((0, 84), (0, 32)))
    scales = padded.reshape(3, 128, 9, 128).max(axis=(1, 3)) / np.float32(448)
    np.testing.assert_array_equal(rounded.scales.numpy(), scales)
    codes = (values / np.kron(scales, np.ones((128, 128), F32))[:300, :1120]).astype(E4M3)
    assert rounded.codes.numpy().tobytes() == codes.tobytes()


@pytest.mark.parametrize("path", kernels.PATHS)
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_every_path_gives_the_same_nvfp4(path, dtype):
    source = matrix(dtype).numpy()
    for width, kind in ((560, U8), (70, E4M3)):
        ours, plain = np.empty((2, 300, width), kind)
        kernels.nvfp4(source, 0.004, ours, path)
        kernels.nvfp4(source, 0.004, plain, "numpy")
        assert ours.tobytes() == plain.tobytes()


@pytest.mark.parametrize("path", kernels.PATHS)
def test_fp4_ties_go_to_even(path):
    ties = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], F32)
    source = np.stack([np.hstack([each, -each]) for each in (ties, np.nextafter(ties, 0), np.nextafter(ties, 9))])
    packed = np.empty((3, 8), U8)
    kernels.nvfp4(source, 1.0, packed, path)
    codes = unpack_fields(from_array(packed), 4).numpy()
    np.testing.assert_array_equal(FP4.levels.numpy()[codes], source.astype(ml_dtypes.float4_e2m1fn).astype(F32))


@pytest.mark.parametrize("dtype", [U8, I32], ids=str)
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_fields_lie_from_the_lowest_bits_up(bits, dtype):
    fields = np.random.default_rng(0).integers(0, 2**bits, (3, 75), U8)
    packed = pack_fields(from_array(fields), bits, dtype)
    for row, words in zip(fields, packed.numpy(), strict=True):
        assert int.from_bytes(words.tobytes(), "little") == sum(int(f) << bits * i for i, f in enumerate(row))
    np.testing.assert_array_equal(packed[:, 1:4].numpy(), packed.numpy()[:, 1:4])
    np.testing.assert_array_equal(unpack_fields(packed, bits)[1:, 5:75].numpy(), fields[1:, 5:])


def test_a_peak_travels_as_a_number():
    sources = [matrix(BF16), matrix(seed=1)]
    data = pickle.dumps(peak_of(sources))
    assert len(data) < 500
    assert pickle.loads(data).numpy() == max(np.abs(each.numpy(F32)).max() for each in sources)


def test_a_slice_of_a_slice_of_a_stack_needs_only_its_own_expert():
    """Joining all experts for each one would take quadratic time, and fail where their schemes differ."""
    experts = [on_grid("fp8-block", matrix()), on_grid("int8", matrix(seed=1))]
    view = stack(experts).reshape(600, 1120)[100:][200:][10:90, 3:]
    np.testing.assert_array_equal(as_quantized(view).numpy(), experts[1].numpy()[10:90, 3:])


@pytest.mark.parametrize(("bits", "dtype"), [(4, U8), (4, np.dtype(np.int32)), (3, np.dtype(np.int32))])
def test_fields_that_are_cut_and_joined_between_words_are_not_packed_again(bits, dtype):
    values = np.random.default_rng(0).integers(0, 2**bits, (6, 96), U8)
    words = from_array(pack_fields(from_array(values), bits, dtype).numpy())
    fields = unpack_fields(words, bits)

    def cut(matrix, join, left):
        return join([join([matrix[4:, left : left + 32], matrix[:2, :64]], 1), matrix[2:5]], 0)

    for left, is_copied in ((32, True), (1, False)):
        packed = pack_fields(cut(fields, concat, left), bits, dtype)
        assert (fields not in set(ancestry([packed]))) == is_copied
        np.testing.assert_array_equal(unpack_fields(packed, bits).numpy(), cut(values, np.concatenate, left))
