"""The largest magnitude that reaches each matrix and the kv cache."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..canonical.parts.tensor_spec import TensorSpec
from ..common.errors import InputError
from ..tensors.dtypes import Array


class Peaks:
    def __init__(self) -> None:
        self.largest: dict[str, float] = {}
        self._lock = threading.Lock()

    def note(self, name: str, values: Array) -> Array:
        """A hook for the forward pass."""
        peak = float(np.maximum(values.max(), -values.min()))
        if not math.isfinite(peak):
            raise InputError(f"In calibration, the values that reach {name} are not finite. The model is unsound.")
        with self._lock:
            self.largest[name] = max(peak, self.largest.get(name, 0.0))
        return values

    def fill_unseen(self, specs: Sequence[TensorSpec]) -> None:
        """An expert that no token chose gets the widest range of its layer's others, as in ModelOpt."""
        widest: dict[str, float] = defaultdict(float)
        for spec in specs:
            widest[spec.module] = max(widest[spec.module], self.largest.get(spec.name, 0.0))
        for spec in specs:
            if spec.is_layer_matrix:
                self.largest.setdefault(spec.name, widest[spec.module])
