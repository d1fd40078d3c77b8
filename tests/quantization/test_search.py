"""Search and GPTQ on every grid, against rounding to nearest and against the plain forms of their arithmetic."""

import functools
import pickle
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from weightcast.common.errors import InputError
from weightcast.quantization.algorithms import gptq, groups
from weightcast.quantization.algorithms.nearest import nearest
from weightcast.quantization.algorithms.number_sets import of_codes, of_dtype
from weightcast.quantization.algorithms.search import encoder_for, search
from weightcast.quantization.algorithms.trials import searching, with_given_scales
from weightcast.quantization.grid import FP4
from weightcast.quantization.packing.ggml import BLOCK_TYPES, BY_GRID, Blocks
from weightcast.quantization.packing.yalm_tiles import Tiles, from_tiles
from weightcast.quantization.schemes import SCHEMES, YALM_INT4
from weightcast.quantization.statistics import Statistics
from weightcast.tensors.compose import from_array
from weightcast.tensors.dtypes import BF16, E4M3, F16, F32

COLUMNS = 512
GRIDS = {kind.name: kind.grid for kind in BLOCK_TYPES if kind.name != "NVFP4"}
GRIDS |= {name: SCHEMES[name].weights for name in ("int4-group", "nvfp4", "int4", "int8", "fp8")}
SHARED = {name: SCHEMES[name].weights for name in ("fp8-block", "fp8-static")}
every_grid = pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
with_shared_scales = pytest.mark.parametrize("grid", (GRIDS | SHARED).values(), ids=GRIDS | SHARED)


def weights(rows=24, columns=COLUMNS):
    return (np.random.default_rng(0).standard_t(6, (rows, columns)) * 0.02).astype(F32)


@functools.cache
def inputs(seed, tokens=2048):
    """Correlated, and of very unequal sizes, as a model's are."""
    fixed, random = np.random.default_rng(99), np.random.default_rng(seed)
    shared = random.normal(size=(tokens, 48)) @ fixed.normal(size=(48, COLUMNS)) / 4
    return ((shared + random.normal(size=(tokens, COLUMNS))) * fixed.lognormal(0, 0.8, COLUMNS)).astype(F32)


def loss(quantized, original=None):
    """In the output, on other inputs than those that were measured."""
    errors = quantized.numpy() - (weights() if original is None else original)
    return float(np.square(inputs(2) @ errors.T).sum())


def measured(x):
    return Statistics(importance=from_array(np.square(x).sum(axis=0)[None]))


def by_gptq(values, grid, x, to_library=np.asarray):
    encoder = encoder_for(from_array(values), grid, None)
    fields = gptq.round_rows(encoder, range(len(values)), gptq.factor(to_library(x.T @ x), len(x), grid))
    assert {(name, each.dtype, each.shape[1]) for name, each in fields.items()} == set(encoder.fields)
    return encoder.tensor(lambda name, dtype, columns: from_array(fields[name]))


def as_its_consumer_decodes(quantized):
    if kind := BY_GRID.get(quantized.grid):
        return gguf.dequantize(Blocks(quantized).numpy(), gguf.GGMLQuantizationType(kind.number))
    return from_tiles(Tiles(quantized), *quantized.shape).numpy() if quantized.grid == YALM_INT4 else quantized.numpy()


@every_grid
def test_each_method_loses_less_than_the_one_before_and_is_stored_exactly(grid):
    matrix = from_array(weights())
    found = [nearest(matrix, grid), search(matrix, grid), search(matrix, grid, measured(inputs(1)))]
    found.append(by_gptq(weights(), grid, inputs(1)))
    for each in found:
        assert each.grid == grid
        np.testing.assert_array_equal(as_its_consumer_decodes(each), each.numpy())
    plain, searched = (np.square(each.numpy() - weights()).sum() for each in found[:2])
    assert searched < plain < 0.15 * 4.0 ** (2 - min(grid.codes.bits, 5)) * 4 * np.square(weights()).sum()
    assert loss(found[2]) < loss(found[1])
    assert loss(found[3]) < 0.7 * loss(found[2])


@pytest.mark.parametrize("grid", SHARED.values(), ids=SHARED)
def test_gptq_keeps_the_scales_that_rows_share(grid):
    plain, found = nearest(from_array(weights()), grid), by_gptq(weights(), grid, inputs(1))
    np.testing.assert_array_equal(found.scales.numpy(), plain.scales.numpy())
    assert loss(found) < 0.6 * loss(plain)


@every_grid
def test_every_width_of_vector_and_numpy_give_the_same_bits(grid, monkeypatch):
    values = weights(3)
    values[0, :40] = 0
    values[1, 7] = 3
    call, results = groups.GroupSearch.__call__, []
    for lanes in (16, 8, 4, 0):
        monkeypatch.setattr(groups.GroupSearch, "__call__", functools.partialmethod(call, lanes=lanes))
        results.append(search(from_array(values), grid, measured(inputs(1))).numpy().tobytes())
    assert len(set(results)) == 1


@pytest.mark.parametrize("name", ["int4-group", "nvfp4", "Q4_K", "IQ4_XS", "int4", "fp8"])
def test_gptq_on_torch_tensors_is_that_in_c(name):
    ours, theirs = (by_gptq(weights(), GRIDS[name], inputs(1), to) for to in (np.asarray, torch.from_numpy))
    assert loss(theirs) == pytest.approx(loss(ours), rel=0.03)
    assert np.mean(ours.codes.numpy() == theirs.codes.numpy()) > 0.7


def test_with_given_scales_it_is_the_column_loop_of_the_paper(monkeypatch):
    grid, x, values = replace(GRIDS["int4-group"], rows=None, columns=None), inputs(1), weights()
    monkeypatch.setattr(gptq, "searching", lambda grid: with_given_scales(searching(grid)))
    found, hessian = by_gptq(values, grid, x), x.T @ x
    order, scale = gptq.factor(hessian.copy(), len(x), grid).order, found.scales.numpy().item()
    diagonal, trust = gptq.damped(hessian.diagonal(), len(x))
    hessian = hessian.astype(float) * trust
    np.fill_diagonal(hessian, diagonal)
    upper = np.linalg.cholesky(np.linalg.inv(hessian[order][:, order])).T
    left, codes = values[:, order].astype(float), np.empty(values.shape)
    for at, column in enumerate(order):
        codes[:, column] = np.rint(left[:, at] / scale).clip(-8, 7)
        left[:, at:] -= np.outer((left[:, at] - codes[:, column] * scale) / upper[at, at], upper[at, at:])
    assert np.mean(codes == found.codes.numpy()) > 0.99


@pytest.mark.parametrize("tokens", [0, 1, 4, 16, 64, 256])
@pytest.mark.parametrize("name", ["int4-group", "nvfp4", "Q4_K"])
def test_few_tokens_do_no_worse_than_a_search(name, tokens):
    values = weights(96)
    searched = loss(search(from_array(values), GRIDS[name]), values)
    assert loss(by_gptq(values, GRIDS[name], inputs(1)[:tokens]), values) < 1.02 * searched


def test_a_few_giant_tokens_do_not_spoil_the_others():
    grid, x = GRIDS["nvfp4"], inputs(1).copy()
    assert gptq.without_giants(x) is x
    x[::512] *= 3000
    tamed = loss(by_gptq(weights(), grid, gptq.without_giants(x)))
    assert tamed < 1.15 * loss(by_gptq(weights(), grid, inputs(1)))
    assert tamed < 0.7 * loss(by_gptq(weights(), grid, x))


@pytest.mark.parametrize("name", ["int4-group", "int4", "int8"])
def test_a_row_need_not_be_whole_groups(name):
    values, x = weights(columns=COLUMNS - 11), inputs(1)[:, 11:]
    plain = np.square(x @ (nearest(from_array(values), GRIDS[name]).numpy() - values).T).sum()
    for found in search(from_array(values), GRIDS[name], measured(x)), by_gptq(values, GRIDS[name], x):
        assert np.square(x @ (as_its_consumer_decodes(found) - values).T).sum() < plain


@with_shared_scales
def test_zeros_constants_and_tiny_weights_survive(grid):
    values = weights(6)
    values[:5] = np.array([0, 0.05, -0.05, 1e-30, 0])[:, None]
    values[4, 3] = 0.1
    x = inputs(1)[:64].copy()
    x[:, :40] = 0
    for found in search(from_array(values), grid), by_gptq(values, grid, x):
        assert not as_its_consumer_decodes(found)[0].any()
        np.testing.assert_allclose(as_its_consumer_decodes(found)[:5], values[:5], atol=0.02)


@pytest.mark.parametrize("name", ["Q4_0", "Q5_1", "Q4_K", "IQ4_XS", "int4"])
def test_a_weight_beyond_the_scales_is_refused(name):
    values = weights(1)
    values[0, 5] = 1e10
    with pytest.raises(InputError, match="huge holds a value too large"):
        search(from_array(values, "huge"), GRIDS[name]).numpy()


@pytest.mark.parametrize("name", ["int4-group", "nvfp4", "IQ4_XS"])
def test_any_rows_get_the_same_codes_here_or_on_another_machine(name):
    values = weights(3 * 400).reshape(3, 400, COLUMNS).astype(BF16)
    importance = np.stack([np.square(inputs(1)).sum(axis=0), np.zeros(COLUMNS, F32), np.arange(COLUMNS, dtype=F32)])
    statistics = Statistics(from_array(np.array(1, F32)), from_array(importance))
    stack = search(from_array(values), GRIDS[name], statistics)
    copy = pickle.loads(pickle.dumps(search(from_array(values), GRIDS[name], statistics).codes))
    np.testing.assert_array_equal(
        copy.reshape(1200, COLUMNS)[390:777].numpy(), stack.codes.numpy().reshape(1200, -1)[390:777]
    )
    for expert, row in enumerate(importance):
        own = replace(statistics, importance=from_array(row[None]) if row.any() else None)
        np.testing.assert_array_equal(
            stack.numpy()[expert], search(from_array(values[expert]), GRIDS[name], own).numpy()
        )


@pytest.mark.parametrize("fields", [("codes", "scales"), ("scales", "codes")])
@pytest.mark.parametrize("name", ["int4-group", "nvfp4", "fp8"])
def test_scales_that_are_stored_apart_are_searched_once(name, fields, monkeypatch, tmp_path):
    call, searched = groups.GroupSearch.__call__, []

    def counted(self, values, *others):
        searched.append(values.size * self.refits)
        return call(self, values, *others)

    def read_apart(cache):
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
        monkeypatch.setattr("weightcast.quantization.algorithms.found_scales._files", set())
        searched.clear()
        found = search(from_array(weights(1200)), GRIDS[name])
        return [getattr(found, field).numpy(F32).tobytes() for field in fields], sum(searched) / found.size

    monkeypatch.setattr(groups.GroupSearch, "__call__", counted)
    (tmp_path / "file").touch()
    (kept, once), (again, twice) = read_apart(tmp_path), read_apart(tmp_path / "file")
    assert once == 1 and twice > 1.5 and kept == again
    assert not list((tmp_path / "weightcast").iterdir())


def test_without_data_a_column_of_small_weights_is_taken_for_a_large_input():
    values, grid = weights(256), GRIDS["Q4_K"]
    values[:, ::64] /= 4
    even = Statistics(importance=from_array(np.ones((1, COLUMNS), F32)))
    guessed, plain = (np.square(search(from_array(values), grid, each).numpy() - values) for each in (None, even))
    assert guessed[:, ::64].sum() < 0.2 * plain[:, ::64].sum()
    assert guessed.sum() < 1.2 * plain.sum()


def test_codes_of_8_bits_can_be_negated():
    for found in search(from_array(weights()), GRIDS["Q8_0"]), by_gptq(weights(), GRIDS["int8"], inputs(1)):
        assert found.codes.numpy().min() == -127


def test_fp32_scales_of_4_bits_are_exact_in_16():
    scales = search(from_array(weights()), GRIDS["int4-group"]).scales.numpy()
    assert (scales < 0).any()
    for dtype in (BF16, F16):
        np.testing.assert_array_equal(scales.astype(dtype).astype(F32), scales)


@pytest.mark.parametrize("dtype", [F16, BF16, E4M3], ids=str)
def test_snapping_is_a_cast(dtype):
    random = np.random.default_rng(3)
    values = (random.normal(size=20000) * 2.0 ** random.integers(-28, 6, 20000)).astype(F32)
    np.testing.assert_array_equal(of_dtype(dtype).snap(values), values.astype(dtype).astype(F32))
    assert set(of_codes(FP4).snap(values)) == set(FP4.levels.numpy())
