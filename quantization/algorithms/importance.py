"""How much an error in each column of a matrix counts: the mean square of its input, measured or guessed.

Only exactly rounded arithmetic is used, so that every machine finds the same codes.
"""

from __future__ import annotations

import math

import numpy as np

from ...tensors.dtypes import F32, Array
from ...tensors.tensor import Tensor
from ..quantized_tensor import read_rows

_LEAST = 0.01
"""As a share of a typical column's. Other text may use the columns that calibration did not."""
_MOST_GUESSED = 100
_SAMPLE_RUNS = 4
_RUN_ROWS = 128


def typical(values: Array) -> float:
    """The median of the positive ones. A few inputs can be so large that a mean would say nothing of the others."""
    used = values[values > 0]
    return float(np.median(used)) if len(used) else 1


def importance_for(matrix: Tensor, rows: range, measured: Tensor | None) -> Array:
    """A row of it, for one matrix of a stack or for all of `matrix`. `measured` has a row for each equal part."""
    if measured:
        part = rows.start * measured.rows // matrix.rows
        found = read_rows(measured, range(part, part + 1))
        if found.any():
            return np.asarray(found / F32.type(typical(found)) + F32.type(_LEAST))
    return guessed_importance(matrix, rows)


def guessed_importance(matrix: Tensor, rows: range) -> Array:
    """From the size of each column's weights, in a sample of the rows.

    Training leaves unusually small weights on the few inputs that are very large, and unusually large ones on inputs
    that it relies on. So a column counts the more, the further it is from the typical size, on either side.
    """
    sizes = np.zeros((1, matrix.columns), F32)
    step = max(_RUN_ROWS, math.ceil(len(rows) / _SAMPLE_RUNS))
    runs = [rows[start : start + _RUN_ROWS] for start in range(0, len(rows), step)]
    for run in runs:
        sample = read_rows(matrix, run)
        np.abs(sample, out=sample)
        sample /= sample.sum(axis=1, keepdims=True) + F32.type(2.0**-100)
        sizes += sample.sum(axis=0)
    deviations = sizes / F32.type(typical(sizes)) - 1
    chance = 1 / math.sqrt(sum(map(len, runs)))
    ratios = (1 + deviations - deviations.clip(-chance, chance)).clip(0.1, 10)
    cubes = ratios * ratios * ratios
    return np.asarray(np.maximum(cubes, 1 / (cubes * ratios * ratios)).clip(max=_MOST_GUESSED))
