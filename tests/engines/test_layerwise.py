"""The layer-by-layer pass: on numpy, with bf16 products, and on torch's tensors."""

import numpy as np
import pytest
import torch

import weightcast
from support.models import CASES, IDS, MORE_CASES, tiny
from weightcast.engines.forward import NumpySession
from weightcast.engines.forward.layerwise import Layerwise
from weightcast.engines.forward.weights import Arithmetic, Hooks
from weightcast.tensors import bf16_products
from weightcast.tensors.arrays import to_numpy
from weightcast.tensors.dtypes import BF16, F32

SEQUENCES = [list(IDS), list(IDS[3:8])]
needs_bf16 = pytest.mark.skipif(not bf16_products.AVAILABLE, reason="This processor has no bf16 products.")


def logits_of(model, *arithmetic, threads=2):
    return to_numpy(Layerwise(model, SEQUENCES, threads, Hooks(), Arithmetic(*arithmetic)).run().logits(slice(None)))


@pytest.mark.parametrize("case", [*CASES, *MORE_CASES])
def test_numpy_and_torch_give_a_sessions_logits(case, monkeypatch):
    model = weightcast.load(tiny(case).path)
    expected = np.concatenate([NumpySession(model).feed(ids, all_logits=True) for ids in SEQUENCES])
    np.testing.assert_allclose(logits_of(model), expected, atol=3e-4)
    monkeypatch.delattr(torch.Tensor, "__array__")  # numpy cannot take a GPU's tensor either.
    np.testing.assert_allclose(logits_of(model, "cpu"), expected, atol=3e-4)


@needs_bf16
@pytest.mark.parametrize("shape", [(1, 1, 2), (7, 17, 6), (13, 64, 130), (6, 99, 2050), (50, 180, 32)])
def test_a_bf16_product_is_that_of_the_rounded_factors(shape):
    (rows, columns, depth), random = shape, np.random.default_rng(0)
    left, right = random.standard_normal((rows, depth)).astype(BF16), random.standard_normal((columns, depth), F32)
    wider = np.ones((rows + 1, columns + 20), F32)
    expected = wider.astype(float)
    expected[:rows, :columns] += left.astype(float) @ right.astype(BF16).astype(float).T
    bf16_products.add_product(wider[:rows, :columns], left, bf16_products.packed(right))
    np.testing.assert_allclose(wider, expected, atol=1e-3)


@needs_bf16
def test_bf16_products_are_close_and_do_not_depend_on_the_threads():
    model = weightcast.load(tiny(dtype="bfloat16").path)
    exact, fast = logits_of(model), logits_of(model, None, True)
    assert 0 < np.abs(fast - exact).max() < 0.02 * np.abs(exact).max()
    np.testing.assert_array_equal(logits_of(model, None, True, threads=5), fast)
