"""`--calibrate`: the ranges of a model's activations and kv cache, measured on the user's text."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping

import numpy as np

from ..canonical.model import DecoderModel
from ..version import __version__
from .checkpoints import Checkpoints, Reached
from .layers import embed, measure_layer
from .sample import Sample

Progress = Callable[[int, int], None]


class Calibration:
    """It goes layer by layer over the whole sample, so memory follows one layer and the sample, never the model."""

    def __init__(self, model: DecoderModel, sample: Sample) -> None:
        self._model, self.sample = model, sample
        self._ranges: Mapping[str, float] | None = None
        self.resumed_after = 0
        """The layers that an earlier run had measured."""

    def ranges(self) -> Mapping[str, float]:
        """As `Ranges.measure` gives them."""
        return self.run() if self._ranges is None else self._ranges

    def run(
        self, identity: str | None = None, threads: int = 1, progress: Progress | None = None
    ) -> Mapping[str, float]:
        """With the model's `identity`, the work is saved after each layer and taken up again by the next run."""
        model, sequences = self._model, self.sample.sequences
        layers, checkpoints = len(model.config.layers), Checkpoints(identity and self._key(identity))
        reached = checkpoints.load() or Reached(0, {}, embed(model, sequences))
        self.resumed_after = reached.layers
        for index in range(reached.layers, layers):
            if progress:
                progress(index, layers)
            reached.ranges.update(measure_layer(model, index, sequences, reached.arrays, threads))
            reached = Reached(index + 1, reached.ranges, reached.arrays if index + 1 < layers else {})
            checkpoints.save(reached)
        if progress and self.resumed_after < layers:
            progress(layers, layers)
        self._ranges = reached.ranges
        return self._ranges

    def _key(self, identity: str) -> str:
        digest = hashlib.sha256(json.dumps([__version__, identity, list(map(len, self.sample.sequences))]).encode())
        digest.update(np.concatenate(self.sample.sequences).astype(np.int64).tobytes())
        return digest.hexdigest()[:32]
