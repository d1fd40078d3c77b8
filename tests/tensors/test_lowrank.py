import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from weightcast.tensors import kernels
from weightcast.tensors.compose import from_array
from weightcast.tensors.dtypes import BF16
from weightcast.tensors.lowrank import ColumnsRescaled, LowRankSum, RowsRescaled


def normal(seed, *shapes):
    random = np.random.default_rng(seed)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


@settings(max_examples=40)
@given(st.integers(1, 19), st.integers(1, 600), st.integers(1, 20))
@example(9, 1000, 200)
def test_every_path_gives_the_same_bits(rows, columns, rank):
    base, left, right = normal(rows, (rows, columns), (rows, rank), (rank, columns))
    results = {lanes: base.copy() for lanes in (0, 1, 8, 16)}
    for lanes, out in results.items():
        kernels.add_product(out, left, right, lanes)
    assert len({out.tobytes() for out in results.values()}) == 1
    np.testing.assert_allclose(results[0], base + left.astype(float) @ right, atol=1e-4)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_a_rectangle_has_the_bits_of_the_whole(axis):
    base, left, right, lengths = normal(0, (70, 300), (70, 16), (16, 300), 70 if axis == 1 else 300)
    base = base.astype(BF16)
    tensor = LowRankSum(*map(from_array, (base, left, right)), 0.3)
    expected = base.astype(float) + 0.3 * left.astype(float) @ right
    if axis is not None:
        tensor = (ColumnsRescaled, RowsRescaled)[axis](tensor, from_array(lengths))
        expected *= np.expand_dims(lengths / np.linalg.norm(expected, axis=axis), axis)
    whole = tensor.numpy()
    np.testing.assert_allclose(whole, expected, atol=1e-5)
    for block_bytes in (1, 5000):
        tensor.block_bytes = block_bytes
        assert tensor[3:68, 17:290].numpy().tobytes() == whole[3:68, 17:290].tobytes()
