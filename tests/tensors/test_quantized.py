"""The quantised tensor, its views, and the schemes with shared scales, against arithmetic on whole arrays."""

import pickle

import ml_dtypes
import numpy as np
import pytest

from weightcast.tensors import kernels
from weightcast.tensors.compose import concat, from_array, split, stack
from weightcast.tensors.dtypes import BF16, E4M3, E8M0, F16, F32, I8, I32, U8
from weightcast.tensors.measured import peak_of
from weightcast.tensors.packing import pack_fields, unpack_fields
from weightcast.tensors.quantize import to_fp8_blocks, to_fp8_static, to_nvfp4
from weightcast.tensors.quantized import E2M1, Parts, Quantized
from weightcast.tensors.quantized_views import parts_of, rounding_step
from weightcast.tensors.regrid import round_like


def matrix(dtype=F32, shape=(300, 1120), seed=0):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(shape) * np.exp(rng.uniform(-16, 2, (shape[0], 1)))
    values[3] = 0
    tensor = from_array(values.astype(dtype))
    tensor.block_bytes = 50000
    return tensor


def blank(shape, dtype):
    return from_array(np.zeros(shape, dtype))


def like(scheme, codes, scales, group, **more):
    def make(source):
        grid = (-(-source.rows // more.get("block_rows", 1)), -(-source.columns // group))
        zeros = blank(grid, U8) if scheme == "gptq" else None
        form = Parts(scheme, blank(source.shape, codes), blank(grid, scales), group, zeros=zeros, **more)
        return round_like(form, source, peak_of([source]))

    return make


SHUFFLED = from_array(np.random.default_rng(0).permutation(1120) // 32)
ROUNDERS = {
    "fp8-block": to_fp8_blocks,
    "fp8-static": lambda source: to_fp8_static(source, peak_of([source])),
    "nvfp4": lambda source: to_nvfp4(source, peak_of([source])),
    "like-gptq": like("gptq", U8, F16, 32, bits=4),
    "like-act-order": like("gptq", U8, F16, 32, bits=3, order=SHUFFLED),
    "like-int8": like("int8", I8, BF16, 1120),
    "like-mxfp4": like("mxfp4", U8, E8M0, 32, bits=4, levels=E2M1),
    "like-fp8-block": like("fp8-block", E4M3, BF16, 64, block_rows=32),
    "like-fp8-static": like("fp8-static", E4M3, BF16, 1120, block_rows=300),
}


@pytest.mark.parametrize("name", ROUNDERS)
def test_no_value_moves_by_more_than_half_a_step(name):
    source = matrix()
    rounded = Quantized(ROUNDERS[name](source))
    values, step = rounded.numpy(), rounding_step(rounded).numpy()
    error = np.abs(values - source.numpy())
    assert (error <= 0.5001 * step).all()
    assert (error > 0.49 * step).any()
    assert np.linalg.norm(error) < 0.25 * np.linalg.norm(source.numpy())
    np.testing.assert_array_equal(rounded[100:270, 37:1001].numpy(), values[100:270, 37:1001])


@pytest.mark.parametrize("name", ROUNDERS)
def test_parts_survive_slicing_and_joining_between_groups(name):
    whole = Quantized(ROUNDERS[name](matrix()))
    halves = split(whole, [512, 608], axis=1)
    views = [whole[7:200, 128:640], concat([whole[150:], whole[:20]]).take([9, 160, 3]), stack([whole, whole])[1]]
    if whole.parts.scales.columns > 1 and not whole.parts.order:
        views.append(concat(halves, axis=1))
        assert parts_of(whole[:, 5:]) is None
    for view in views:
        np.testing.assert_array_equal(Quantized(parts_of(view)).numpy(), view.numpy())
    for lost in (whole.astype(BF16), whole.T, whole.map(np.negative), concat([whole, matrix()])):
        assert parts_of(lost) is None


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_fp8_blocks_with_ragged_edges(dtype):
    source = matrix(dtype)
    parts, values = to_fp8_blocks(source), source.numpy(F32)
    padded = np.pad(np.abs(values), ((0, 84), (0, 32)))
    scales = padded.reshape(3, 128, 9, 128).max(axis=(1, 3)) / np.float32(448)
    np.testing.assert_array_equal(parts.scales.numpy(), scales)
    codes = (values / np.kron(scales, np.ones((128, 128), F32))[:300, :1120]).astype(E4M3)
    assert parts.codes.numpy().tobytes() == codes.tobytes()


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
    np.testing.assert_array_equal(E2M1.numpy()[codes], source.astype(ml_dtypes.float4_e2m1fn).astype(F32))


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
