"""Every code path casts as ml_dtypes does, bit for bit."""

import functools
import itertools
import platform
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from support.tools import missing_oracle
from weightcast.tensors import kernels

FORMATS = [np.dtype(kind) for kind in ("f4", "f2", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn)]
PAIRS = list(itertools.product(FORMATS, FORMATS))
NATIVE = Path(__file__).parents[2] / "tensors" / "native"


def unsigned(values):
    return values.view(f"u{values.itemsize}")


@functools.cache
def inputs(dtype):
    """Every pattern of a small format. For fp32: each value of those formats, each midpoint, and their neighbours."""
    if dtype.itemsize < 4:
        return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    edges = [np.array([np.nan, np.inf, 1e-45, 3.4028235e38], "f4")]
    with np.errstate(all="ignore"):
        for small in FORMATS[1:]:
            steps = np.unique(np.abs(inputs(small).astype("f4").astype("f8")))
            steps = steps[np.isfinite(steps)]
            steps = np.append(steps, 2 * steps[-1] - steps[-2])
            edges += [steps.astype("f4"), ((steps[1:] + steps[:-1]) / 2).astype("f4")]
    bits = unsigned(np.concatenate(edges))
    bits = np.concatenate([bits, bits + 1, bits - 1])
    return np.concatenate([bits, bits ^ 0x80000000]).view("f4")


def check(convert, source, target):
    values = inputs(source)
    with np.errstate(all="ignore"):
        expected = values if source == target else values.astype("f4").astype(target)
        nan, finite = np.isnan(expected.astype("f4")), np.isfinite(expected.astype("f4"))
        result, all_finite = convert(values, target)
        assert np.array_equal(np.isnan(result.astype("f4")), nan)
    exact = ~nan | (source == target)  # A cast may change a NaN's payload.
    assert np.array_equal(unsigned(result)[exact], unsigned(expected)[exact])
    assert not all_finite
    assert convert(values[finite], target)[1]


def on(path):
    def convert(values, target):
        out = np.empty((1, len(values)), target)
        return out[0], kernels.convert(values[None], out, path)

    return convert


def test_the_kernels_were_built():
    assert kernels.PATHS[-2:] == ("portable", "numpy")


@pytest.mark.parametrize("path", kernels.PATHS)
@pytest.mark.parametrize(("source", "target"), PAIRS, ids=str)
def test_casts_equal_ml_dtypes(path, source, target):
    check(on(path), source, target)


@pytest.mark.skipif(platform.system() != "Linux" or "neon" in kernels.PATHS, reason="NEON is emulated on x86 Linux")
def test_neon_casts_equal_ml_dtypes(tmp_path):
    tools = ["aarch64-linux-gnu-gcc", "qemu-aarch64"]
    if not all(map(shutil.which, tools)):
        missing_oracle(f"needs {' and '.join(tools)}")
    driver, sources = tmp_path / "driver", [Path(__file__).with_name("cast_driver.c"), NATIVE / "cast.c"]
    subprocess.run([tools[0], "-O3", "-Wall", "-Werror", "-static", f"-I{NATIVE}", *sources, "-o", driver], check=True)

    def convert(values, target):
        formats = [str(FORMATS.index(dtype)) for dtype in (values.dtype, target)]
        done = subprocess.run([tools[1], driver, "neon", *formats], input=values.tobytes(), capture_output=True)
        assert done.returncode in (0, 3)
        return np.frombuffer(done.stdout, target), done.returncode == 0

    for source, target in PAIRS:
        check(convert, source, target)


@pytest.mark.parametrize("path", kernels.PATHS)
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_one_bad_value_is_noticed_at_any_position(path, dtype):
    for position in (0, 7, 8, 31, 1023, 1024, 1036):
        values = np.ones((3, 1040), dtype)[:, :1037]
        assert kernels.is_finite(values, path)
        values[2, position] = np.nan
        assert not kernels.is_finite(values, path)
        assert not kernels.convert(values, np.empty(values.shape, "f2"), path)


@pytest.mark.parametrize("path", kernels.PATHS)
@pytest.mark.parametrize(("value", "fits"), [(65280, True), (-65280, True), (65536, False), (-65536, False)])
def test_the_least_overflow_of_fp16_is_noticed_in_every_lane(path, value, fits):
    for position in range(37):
        values = np.ones((1, 37), ml_dtypes.bfloat16)
        values[0, position] = value
        assert kernels.convert(values, np.empty(values.shape, "f2"), path) == fits


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
def test_transpose_between_strided_views(dtype):
    source = np.random.default_rng(0).integers(0, 255, (45, 70)).astype(dtype)[1:44, 3:62]
    target = np.zeros((60, 50), dtype)
    kernels.transpose(source, target[1:, 2:45])
    assert np.array_equal(target, np.pad(source.T, ((1, 0), (2, 5))))
