"""Each method's rule on each grid: what it made passes, and a small fault does not."""

from dataclasses import replace

import numpy as np
import pytest

from weightcast.quantization import schemes
from weightcast.quantization.algorithms.nearest import nearest
from weightcast.quantization.algorithms.search import search
from weightcast.quantization.row_errors import Tolerance, row_errors
from weightcast.quantization.statistics import Statistics
from weightcast.tensors.compose import from_array
from weightcast.tensors.dtypes import F32
from weightcast.verification.rounding_rules import RULES, Judge

SHAPE = 48, 1024
NAMES = "int4-group int4 int8 gptq nvfp4 mxfp4 fp8 fp8-block"
NAMES += " q8_0 q4_0 q4_1 q5_0 q5_1 q2_k q3_k q4_k q5_k q6_k iq4_nl iq4_xs"
CASES = [(method, name) for method in ("nearest", "search") for name in NAMES.split()]


def weights(awkward=False):
    random = np.random.default_rng(0)
    values = random.standard_t(5, SHAPE).astype(F32) * 0.02
    if awkward:
        values[:, random.choice(SHAPE[1], 6)] *= 40
        values[1] = 0
        values[2:12] *= np.logspace(-1, -10, 10, dtype=F32)[:, None]
        values[12, :256] = np.abs(values[12, :256]) + 1
        values[13, 32:64] *= 1e-3
    return values


def rounded(values, method, name):
    grid = schemes.SCHEMES[name].weights
    if method == "nearest":
        return nearest(from_array(values), grid)
    importance = np.random.default_rng(1).lognormal(0, 2, (1, SHAPE[1])).astype(F32)
    return search(from_array(values), grid, Statistics(None, from_array(importance)))


def fault_in(stored, values, method, changed=None):
    judge = Judge(stored, from_array(values), RULES[method])
    return judge.fault_in(stored.numpy() if changed is None else changed, values, 0) or judge.too_far()


@pytest.mark.parametrize(("method", "name"), CASES)
def test_sound_rounding_passes_with_outliers_and_tiny_rows(method, name):
    values = weights(awkward=True)
    stored = rounded(values, method, name)
    assert fault_in(stored, values, method) is None
    assert fault_in(stored.T, values.T.copy(), method) is None


@pytest.mark.parametrize(("method", "name"), CASES)
def test_a_fault_in_one_row_is_found_there(method, name):
    values = weights()
    stored = rounded(values, method, name)
    swapped, shifted, zeroed, offset = (stored.numpy() for _ in range(4))
    swapped[20, 128:192] = np.roll(swapped[20, 128:192], 32)
    shifted[20] = shifted[21]
    zeroed[20, : None if name == "q2_k" else 256] = 0  # At two bits, 0 is near to most weights.
    steps = stored.row_scales.numpy(F32)[20].repeat(stored.group) * (16 if name.startswith("iq4") else 1)
    offset[20, 128:160] += steps[128:160]
    found = [fault_in(stored, values, method, changed) for changed in (swapped, shifted, zeroed, offset)]
    assert [each and each.row for each in found] == [20] * 4


@pytest.mark.parametrize(("method", "name"), [("nearest", "q8_0"), ("search", "q4_0"), ("search", "int4-group")])
def test_an_inflated_scale_excuses_nothing(method, name):
    values = weights()
    stored = rounded(values, method, name)
    scales = stored.scales.numpy(F32) * 4
    codes = np.rint(values / scales.repeat(stored.group, axis=1)).astype(np.int8)
    assert fault_in(replace(stored, codes=from_array(codes), scales=from_array(scales)), values, method)


@pytest.mark.parametrize("precision", [0, 0.5])
@pytest.mark.parametrize(("group", "span", "has_offset"), [(16, 15, True), (32, 14, False), (384, 0, False)])
def test_the_kernel_agrees_with_numpy(precision, group, span, has_offset):
    random, source = np.random.default_rng(2), weights(awkward=True)
    stored = source + random.normal(0, 0.002, SHAPE).astype(F32)
    scales = random.uniform(0.01, 0.03, (SHAPE[0], -(-SHAPE[1] // group))).astype(F32)
    tolerance = Tolerance(0.5, precision, 0.5, 2.0**-9, 1e-6, 0.01, span, has_offset)
    arguments = stored, source, scales, np.full((SHAPE[0], 1), 1e-4, F32), group, tolerance
    for ours, theirs in zip(row_errors(*arguments), row_errors(*arguments, in_c=False), strict=True):
        assert theirs.any()
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-7)
