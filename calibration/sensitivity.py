"""How much a model's output suffers when some of its matrices are rounded, for `--quant auto`.

Running the rest of the model once for each matrix would cost hundreds of passes. So it is run once for each layer, with
all of that layer's matrices rounded. They share the result by how far each alone moves the layer's output.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from ..canonical import rewrite
from ..canonical.config import Config
from ..canonical.model import DecoderModel
from ..engines.forward.layerwise import Layerwise
from ..engines.forward.weights import Arithmetic, Hooks
from ..quantization.budget import probe_rounding
from ..quantization.statistics import HEAD
from ..tensors import bf16_products
from ..tensors.dtypes import BF16, F32, F64, Array
from .memory import Needs, carried

Group = tuple[str, ...]
"""The names of canonical matrices that are rounded together. They lie in one layer, or all outside the layers."""

_EXCERPTS, _EXCERPT_TOKENS = 4, 64
_TOKENS_SCORED_AT_ONCE = 64
_GAIN_OF_DATA = 2.5
"""Rounding with data divides the loss of a product by about this, and that of a table's lookups by nothing."""


def measure_sensitivities(
    model: DecoderModel,
    groups: Collection[Group],
    sequences: Sequence[Sequence[int]],
    has_data: bool,
    threads: int,
    progress: Callable[[int, int], None],
) -> dict[Group, float]:
    """The KL divergence from the model when only that group is rounded. A tied head counts as a matrix of its own."""
    probe = _Probe(rewrite.untie(model), _excerpts(sequences)[: model.config.context], threads)
    by_layer = _by_layer(model, groups)
    exact = probe.start(())
    runs: list[tuple[Layerwise, dict[Group, float]]] = []
    """Each run in which something was rounded, with the share of each group in that."""
    for group in by_layer[None]:
        if before_layers := [name for name in group if name != HEAD]:
            runs.append((probe.fork(probe.start(before_layers), ()), {group: _GAIN_OF_DATA if has_data else 1}))
    layers = len(model.config.layers)
    for index in range(layers):
        progress(index, layers)
        before = probe.fork(exact, ())
        for run in (exact, *(run for run, _ in runs)):
            run.run_layer(index)
        if by_layer[index]:
            moved = {group: _moved(probe.through(index, before, group), exact) for group in by_layer[index]}
            shares = {group: each / (sum(moved.values()) or 1) for group, each in moved.items()}
            runs.append((probe.through(index, before, chain(*moved)), shares))
    runs += [(probe.fork(exact, [HEAD]), {group: 1}) for group in by_layer[None] if HEAD in group]
    found = dict.fromkeys(groups, 0.0)
    for (_, shares), divergence in zip(runs, _divergences(exact, [run for run, _ in runs]), strict=True):
        for group, share in shares.items():
            found[group] += share * divergence
    progress(layers, layers)
    return found


def least_memory(config: Config) -> int:
    """What `measure_sensitivities` holds: a run for each layer, and one run's activations or logits."""
    tokens = _EXCERPTS * _EXCERPT_TOKENS
    runs = (len(config.layers) + 4) * tokens * carried(config)
    logits = 5 * _TOKENS_SCORED_AT_ONCE * config.vocab_size
    return Needs(config, [range(tokens)], (), None).least + (runs + logits) * F32.itemsize


class _Probe:
    """Runs of one sequence through the model, with some matrices rounded."""

    def __init__(self, model: DecoderModel, ids: Sequence[int], threads: int) -> None:
        self._model, self._ids, self._threads = model, ids, threads
        self._arithmetic = Arithmetic(None, bf16_products.AVAILABLE and model.dtype == BF16)

    def start(self, rounded: Iterable[str]) -> Layerwise:
        run = self._run(rounded)
        run.embed()
        return run

    def fork(self, other: Layerwise, rounded: Iterable[str]) -> Layerwise:
        """A run that goes on from where `other` is."""
        run = self._run(rounded)
        run.arrays = {name: array.copy() for name, array in other.arrays.items()}
        return run

    def through(self, layer: int, before: Layerwise, rounded: Iterable[str]) -> Layerwise:
        run = self.fork(before, rounded)
        run.run_layer(layer)
        return run

    def _run(self, rounded: Iterable[str]) -> Layerwise:
        tensors = {**self._model.tensors, **{name: probe_rounding(self._model[name]) for name in rounded}}
        return Layerwise(replace(self._model, tensors=tensors), [self._ids], self._threads, Hooks(), self._arithmetic)


def _excerpts(sequences: Sequence[Sequence[int]]) -> list[int]:
    """One short sequence, from the starts of some that are spread over the text."""
    spread = sorted({len(sequences) * part // _EXCERPTS for part in range(_EXCERPTS)})
    length = _EXCERPTS * _EXCERPT_TOKENS // len(spread)
    return [token for index in spread for token in sequences[index][:length]]


def _by_layer(model: DecoderModel, groups: Iterable[Group]) -> defaultdict[int | None, list[Group]]:
    layers = {spec.name: spec.layer for spec in model.config.tensors()}
    by_layer = defaultdict(list)
    for group in groups:
        by_layer[layers.get(group[0])].append(group)
    return by_layer


def _moved(run: Layerwise, exact: Layerwise) -> float:
    """The squared change of the hidden states, each relative to its size, as the next norm will see it."""
    change = np.square(run.hidden - exact.hidden, dtype=F64).sum(axis=1)
    return float((change / (np.square(exact.hidden, dtype=F64).sum(axis=1) + 1e-30)).sum())


def _divergences(exact: Layerwise, runs: Sequence[Layerwise]) -> Array:
    tokens, sums = len(exact.hidden), np.zeros(len(runs))
    for start in range(0, tokens, _TOKENS_SCORED_AT_ONCE):
        rows = slice(start, start + _TOKENS_SCORED_AT_ONCE)
        truth = _log_softmax(exact.logits(rows))
        chances = np.exp(truth)
        sums += [(chances * (truth - _log_softmax(run.logits(rows)))).sum(dtype=F64) for run in runs]
    return np.asarray(np.maximum(sums / tokens, 1e-9))


def _log_softmax(logits: Array) -> Array:
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits
