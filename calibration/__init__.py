"""`--calibrate`: the ranges of a model's activations and kv cache, measured on the user's text."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable, Mapping

import numpy as np

from ..canonical.model import DecoderModel
from ..engines.forward.layerwise import Layerwise
from ..engines.forward.weights import Hooks
from ..tensors.dtypes import F32
from ..version import __version__
from .checkpoints import Checkpoints, Reached
from .peaks import Peaks
from .sample import Sample

Progress = Callable[[int, int], None]
KEEP_BYTES = 1 << 30
"""A layer of up to this size in fp32 is read once. A larger one is streamed for each sequence."""


class Calibration:
    """It goes layer by layer over the whole sample, so memory follows one layer and the sample, never the model."""

    def __init__(self, model: DecoderModel, sample: Sample) -> None:
        self._model, self.sample = model, sample
        self._ranges: Mapping[str, float] | None = None
        self.resumed_after = 0
        """The layers that an earlier run had measured."""

    def ranges(self) -> Mapping[str, float]:
        """As `Measurements.ranges` gives them."""
        return self.run() if self._ranges is None else self._ranges

    def run(
        self, identity: str | None = None, threads: int = 1, progress: Progress | None = None
    ) -> Mapping[str, float]:
        """With the model's `identity`, the work is saved after each layer and taken up again by the next run."""
        config, peaks = self._model.config, Peaks()
        forward = Layerwise(self._model, self.sample.sequences, threads, Hooks(peaks.note, peaks.note))
        layers, checkpoints = len(config.layers), Checkpoints(identity and self._key(identity))
        if reached := checkpoints.load():
            self.resumed_after, peaks.largest, forward.arrays = reached
        else:
            forward.embed()
        for index in range(self.resumed_after, layers):
            if progress:
                progress(index, layers)
            specs = [spec for spec in config.tensors() if spec.layer == index]
            forward.run_layer(index, keeps=sum(math.prod(spec.shape) for spec in specs) * F32.itemsize <= KEEP_BYTES)
            peaks.fill_unseen(specs)
            checkpoints.save(Reached(index + 1, peaks.largest, forward.arrays if index + 1 < layers else {}))
        if progress and self.resumed_after < layers:
            progress(layers, layers)
        self._ranges = peaks.largest
        return self._ranges

    def _key(self, identity: str) -> str:
        digest = hashlib.sha256(json.dumps([__version__, identity, list(map(len, self.sample.sequences))]).encode())
        digest.update(np.concatenate(self.sample.sequences).astype(np.int64).tobytes())
        return digest.hexdigest()[:32]
