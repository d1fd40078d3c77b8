"""Drawing the next token, for every engine alike."""

from __future__ import annotations

import numpy as np

from ..common.errors import InputError
from ..engines.session import Floats


class Sampler:
    """A temperature of 0 takes the likeliest token."""

    def __init__(self, temperature: float = 0.0, top_p: float = 1.0, seed: int | None = None) -> None:
        if not temperature >= 0:
            raise InputError(f"--temperature must be 0 or more, not {temperature}.")
        if not 0 < top_p <= 1:
            raise InputError(f"--top-p must be above 0 and at most 1, not {top_p}.")
        self._temperature, self._top_p = temperature, top_p
        self._random = np.random.default_rng(seed)

    def sample(self, logits: Floats) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise InputError("The model's output is not finite, so its weights are damaged. Export it again.")
        if self._temperature == 0:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[best]) / self._temperature)
        total = weights.sum()
        # Tokens below this bound cannot add up to 1 - top_p, so they need no sorting.
        ids = np.flatnonzero(weights >= min(1.0, total * (1 - self._top_p) / len(weights)))
        if self._top_p < 1:
            ids = ids[np.argsort(-weights[ids], kind="stable")]
            ids = ids[: np.searchsorted(weights[ids].cumsum(), self._top_p * total) + 1]
        bounds = weights[ids].cumsum()
        return int(ids[np.searchsorted(bounds[:-1], self._random.random() * bounds[-1], side="right")])
