"""`--calibrate`: a model is run on some text, layer by layer, to measure its inputs and to round it by GPTQ.

The inputs are those of the unrounded model, so a layer's rounding waits for no other's.
"""

from __future__ import annotations

import functools
import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ..canonical.model import DecoderModel
from ..common.digests import json_digest
from ..common.errors import StorageError
from ..engines.forward.layerwise import Layerwise
from ..engines.forward.weights import Arithmetic, Hooks
from ..jobs.workers import Workers
from ..quantization.grid import Grid
from ..quantization.policy import Linear
from ..quantization.quantized_tensor import QuantizedTensor
from ..quantization.statistics import HEAD, Importance, Measurements, Statistics
from ..storage.stopping import worker_pool
from ..tensors import bf16_products
from ..tensors.dtypes import BF16
from ..version import __version__
from .cache import Folder, Saved, require_room
from .deferred import Deferred
from .hessians import InputsFile
from .memory import Budget, Needs
from .recorder import Findings, Recorder
from .rounding import LayerRounding
from .sample import Sample

Progress = Callable[[int, int], None]
_GONE = "What calibration measured is gone from the cache folder. Run the same command again."
_IN_A_LAYER = re.compile(r"layers\.(\d+)\.")


class Calibration:
    """Its `measurements` can be planned with at once, and read after `run`."""

    def __init__(self, model: DecoderModel, sample: Sample, export: str, device: str | None) -> None:
        """`export` tells apart the exports that store other matrices under the same names."""
        self._model, self.sample, self._export, self.device = model, sample, export, device
        self.layers = len(model.config.layers)
        self._ranges: dict[str, float] = {}
        self._deferred: dict[str, Deferred] = {}
        self._folder: Folder | None = None
        self._findings = functools.lru_cache(4)(self._load_findings)
        self.measurements = Measurements(lambda: self._ranges, self._importance, self._defer)

    def _importance(self, name: str) -> Importance | None:
        findings = self._findings(self._layer_of(name))
        if findings is None:
            raise StorageError(_GONE)
        return findings.importance.get(name)

    def _load_findings(self, layer: int) -> Findings | None:
        saved = self._folder.load(f"findings-{layer}") if self._folder else None
        return Findings.from_saved(saved) if saved else None

    def _layer_of(self, name: str) -> int:
        """The matrices before the first layer go with that, and those after the last likewise."""
        if found := _IN_A_LAYER.match(name):
            return int(found[1])
        _, after_the_layers = self._model.config.tensor_groups[-1]
        return self.layers - 1 if name in (HEAD, *(spec.name for spec in after_the_layers)) else 0

    def _defer(self, linear: Linear, grid: Grid, statistics: Statistics) -> QuantizedTensor | None:
        """Only whole canonical matrices have a Hessian, and a checksum that `verify` can compute."""
        tensors = self._model.tensors
        held = [tensors.get(name) or tensors["embed.weight"] for name in linear.inputs]
        weight = linear.weight
        if sum(each.rows for each in held) != weight.rows or any(each.columns != weight.columns for each in held):
            return None
        key = json_digest([self._export, linear.name, repr(grid)])
        if key not in self._deferred:
            self._deferred[key] = Deferred(key, linear, grid, statistics)
        return self._deferred[key].tensor()

    def needs(self, matrices: Sequence[Deferred]) -> Needs:
        return Needs(self._model.config, self.sample.sequences, matrices, self.device)

    def resume(self, matrices: Sequence[Deferred], identity: str | None, threads: int) -> int:
        """Take up what earlier runs on the model of this `identity` left, and return the layer to go on from."""
        self._folder = folder = self._folder or Folder(identity and self._key(identity))
        for matrix in matrices:
            matrix.path = folder.path / f"{matrix.key}.codes"
        with worker_pool(threads) as pool:
            list(pool.map(lambda matrix: matrix.open(trusts=False), _unrounded(matrices)))
        waiting = {self._layer_of(matrix.linear.inputs[0]) for matrix in _unrounded(matrices)}
        for layer in range(self.layers):
            if layer in waiting or not (findings := self._load_findings(layer)):
                return layer if folder.load(f"hidden-{layer}") else 0
            self._ranges |= findings.ranges
        return self.layers

    def run(
        self, matrices: Sequence[Deferred], done: int, budget: Budget, workers: Workers, progress: Progress
    ) -> None:
        """Measure the layers after those that are `done`, and have `workers` round `matrices`."""
        assert self._folder
        require_room(sum(matrix.size for matrix in _unrounded(matrices)))
        by_layer = defaultdict(list)
        for matrix in _unrounded(matrices):
            by_layer[self._layer_of(matrix.linear.inputs[0])].append(matrix)
        progress(done, self.layers)
        running: deque[tuple[LayerRounding, Callable[[], None]]] = deque()
        for layer in range(done, self.layers):
            rounding = self._measure(layer, by_layer[layer], budget)
            running.append((rounding, workers.start(rounding)))
            while running and (len(running) >= workers.at_once or layer + 1 == self.layers):
                rounding, wait = running.popleft()
                wait()
                for matrix in rounding.matrices:
                    matrix.open(trusts=True)
                self._folder.remove(f"inputs-{done}", f"hidden-{done}.npz")
                done += 1
                progress(done, self.layers)

    def _measure(self, layer: int, matrices: Sequence[Deferred], budget: Budget) -> LayerRounding:
        """Run a layer, save what that found, and return the rounding that can now be done.

        What passes from layer to layer waits in the cache folder, so that the Hessians can have its memory.
        """
        assert self._folder
        file = InputsFile(self._folder.path / f"inputs-{layer}")
        recorder = Recorder(file, {name for matrix in matrices for name in matrix.linear.distinct_inputs})
        hooks = Hooks(recorder.on_input, recorder.on_cache)
        arithmetic = Arithmetic(budget.device, in_bf16=bf16_products.AVAILABLE and self._model.dtype == BF16)
        forward = Layerwise(self._model, self.sample.sequences, budget.forward_threads, hooks, arithmetic)
        specs = [spec for spec in self._model.config.tensors() if spec.layer == layer]
        if layer == 0:
            forward.embed()
        elif saved := self._folder.load(f"hidden-{layer}"):
            forward.arrays = dict(saved.arrays)
        else:
            raise StorageError(_GONE)
        forward.run_layer(layer, keeps=sum(self._model[spec.name].nbytes for spec in specs) <= budget.weights)
        if layer + 1 == self.layers:
            forward.reach_head()
        else:
            self._folder.save(f"hidden-{layer + 1}", Saved(None, forward.arrays))
        findings = recorder.findings(specs)
        self._folder.save(f"findings-{layer}", findings.to_saved())
        self._ranges |= findings.ranges
        for matrix in matrices:
            matrix.path.unlink(missing_ok=True)
        return LayerRounding(matrices, file.path, dict(recorder.chunks), budget)

    @contextmanager
    def in_cache(self) -> Iterator[None]:
        """If the export fails, all stays for the next run. Once it is written, only the findings do."""
        try:
            yield
            if self._folder:
                self._folder.remove("*.codes", "inputs-*", "hidden-*")
        except RuntimeError as error:
            if type(error).__name__ != "OutOfMemoryError":  # torch's, which need not be installed
                raise
            raise StorageError("The GPU has too little free memory for this model. Leave out --device.") from None
        finally:
            if self._folder:
                self._folder.unlock()

    def _key(self, identity: str) -> str:
        tokens = hashlib.sha256(np.concatenate(self.sample.sequences).astype(np.int64).tobytes()).hexdigest()
        return json_digest([__version__, identity, self.device, tokens, list(map(len, self.sample.sequences))])


def _unrounded(matrices: Sequence[Deferred]) -> list[Deferred]:
    return [matrix for matrix in matrices if matrix.checksum is None]
