"""Any chain of lazy operations reads, in any rectangle, what numpy computes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.bytes import stored
from weightcast import InputError
from weightcast.canonical.parts.tensor_spec import RotaryRows
from weightcast.tensors.compose import concat, pad, split, stack
from weightcast.tensors.dtypes import BF16, E5M2, F16, F32
from weightcast.tensors.reading import Request, read

DTYPES = st.sampled_from([F32, F16, BF16, E5M2])


def noise(shape, dtype=F32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(F32).astype(dtype)


def rounded(values, dtype):
    return values.astype(F32).astype(dtype)


def span(draw, length):
    begin = draw(st.integers(0, length - 1))
    return slice(begin, draw(st.integers(begin + 1, length)))


def step(draw, tensor, values):
    """One more operation, on both sides."""
    matrix, axis = values.ndim == 2, draw(st.integers(0, 1)) if values.ndim == 2 else 0
    match draw(
        st.sampled_from(
            ["rows", "columns", "index", "take", "transpose", "reshape", "pad", "concat", "stack", "cast", "map"]
        )
    ):
        case "columns" if matrix:
            key = span(draw, len(values)), span(draw, values.shape[1])
            return tensor[key], values[key]
        case "index" if values.ndim > 1:
            index = draw(st.integers(-len(values), len(values) - 1))
            return tensor[index], values[index]
        case "take" if values.ndim < 3:
            order = draw(st.lists(st.integers(0, len(values) - 1), min_size=1, max_size=40))
            return tensor.take(order), values[order]
        case "transpose" if matrix:
            return tensor.T, values.T
        case "reshape":
            rows = draw(st.sampled_from([n for n in range(1, values.size + 1) if values.size % n == 0]))
            shape = draw(st.sampled_from([(values.size,), (rows, values.size // rows)]))
            return tensor.reshape(*shape), values.reshape(shape)
        case "pad":
            zeros = np.zeros_like(values).take([0] * draw(st.integers(0, 3)), axis)
            padded = np.concatenate([values, zeros], axis)
            return pad(tensor, padded.shape[axis], axis), padded
        case "concat":
            other = noise(values.shape, draw(DTYPES), seed=1)
            parts = [rounded(part, values.dtype if other.dtype == values.dtype else F32) for part in (values, other)]
            return concat([tensor, stored(other), tensor], axis), np.concatenate([*parts, parts[0]], axis)
        case "stack" if values.ndim < 3:
            other = noise(values.shape, values.dtype, seed=2)
            return stack([stored(other), tensor]), np.stack([other, values])
        case "cast":
            dtype = draw(DTYPES)
            return tensor.astype(dtype), rounded(values, dtype)
        case "map":
            return tensor.map(lambda x: x / 3 + 1), values.astype(F32) / 3 + 1
    rows = span(draw, len(values))
    return tensor[rows], values[rows]


@settings(max_examples=600)
@given(st.data())
def test_recipes_equal_numpy(data):
    values = noise(data.draw(st.lists(st.integers(1, 45), min_size=1, max_size=2)), data.draw(DTYPES))
    tensor = stored(values, data.draw(st.sampled_from([1, 64, 4096])))
    for _ in range(data.draw(st.integers(0, 5))):
        tensor, values = step(data.draw, tensor, values)
    assert (tensor.shape, tensor.dtype) == (values.shape, values.dtype)
    assert tensor.numpy().tobytes() == values.tobytes()

    matrix, dtype = values.reshape(tensor.rows, tensor.columns), data.draw(DTYPES)
    rows, keys = span(data.draw, tensor.rows), [span(data.draw, tensor.columns) for _ in range(2)]
    canvases = [np.zeros(matrix.shape, dtype) for _ in keys]
    read(Request(tensor, rows.start, key.start, out[rows, key]) for key, out in zip(keys, canvases, strict=True))
    for key, canvas in zip(keys, canvases, strict=True):
        expected = np.zeros(matrix.shape, dtype)
        expected[rows, key] = rounded(matrix[rows, key], dtype)
        assert canvas.tobytes() == expected.tobytes()


def test_a_slice_reads_only_its_rows():
    tensor = stored(noise((100, 16)))
    concat([tensor, tensor]).astype(F16)[110:120].numpy()
    assert sum(tensor.source.reads) == 10 * 16 * 4


def test_ranks_share_one_read():
    tensor = stored(noise((50, 48)))
    parts = [*(part.astype(F16) for part in split(tensor, 4, axis=1)), tensor, tensor.astype(BF16)]
    read(Request(part, 0, 0, np.empty(part.shape, part.dtype)) for part in parts)
    assert sum(tensor.source.reads) == tensor.nbytes


def test_interleaved_rope():
    rows = stored(np.arange(16, dtype=F32))
    adjacent = RotaryRows(period=8, dims=6).to_interleaved(rows)
    assert adjacent.numpy().tolist() == [0, 3, 1, 4, 2, 5, 6, 7, 8, 11, 9, 12, 10, 13, 14, 15]
    assert RotaryRows(8, 6).from_interleaved(adjacent).numpy().tolist() == list(range(16))


@pytest.mark.parametrize("recipe", [lambda t: t, lambda t: t.T, lambda t: t.take([3, 1]), lambda t: t.map(abs)])
@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [(np.nan, F32, "holds NaN"), (-np.inf, BF16, "holds infinity"), (1e5, F16, "100000, which overflows fp16.*bf16")],
)
def test_bad_values_name_their_tensor(recipe, value, dtype, message):
    values = noise((5, 7))
    values[3, 4] = value
    with pytest.raises(InputError, match=f"Tensor w in counted.bin .*{message}"):
        recipe(stored(values)).astype(dtype).numpy()


def test_a_rectangle_outside_the_tensor_is_an_error():
    with pytest.raises(IndexError):
        stored(noise((9, 4)))[:5].read_into(np.empty((2, 4), F32), row=4)
