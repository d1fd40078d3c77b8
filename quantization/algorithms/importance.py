"""How much an error in each column of a matrix counts: the mean square of its input, as far as that can be trusted."""

from __future__ import annotations

import numpy as np

from ...tensors.dtypes import F32, Array

LEAST_IMPORTANCE = 0.01
"""As a share of a typical column's. Other text may use the columns that calibration did not."""


def typical(importance: Array) -> float:
    """The median of the columns in use. A few columns can be so large that a mean would say nothing of the others."""
    used = importance[importance > 0]
    return float(np.median(used)) if len(used) else 1


def tempered(importance: Array) -> Array:
    return importance / F32.type(typical(importance)) + F32.type(LEAST_IMPORTANCE)
