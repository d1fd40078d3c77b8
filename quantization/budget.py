"""`--quant auto`: the scheme for each matrix that loses the least within a number of bytes.

The KL divergence of a rounded model is close to a sum over its matrices. Each term is the matrix's squared error in its
scheme, times a sensitivity that `calibration/sensitivity.py` measures.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..tensors.compose import from_array
from ..tensors.dtypes import F32, F64, Array
from ..tensors.measured import peak_of
from ..tensors.tensor import Tensor
from .algorithms.nearest import nearest
from .grid import INT4, Grid
from .policy import Linear
from .schemes import Scheme
from .statistics import Statistics

Choice = Mapping[str, Scheme | None]
"""The scheme of each unit, by its name. None stands for floats."""

_PROBE = Grid(INT4, columns=32)
_SAMPLED_WEIGHTS = 1 << 15
_CLOSE_ENOUGH = 0.9
"""A search ends at a KL divergence of this share of its bound. The rest is worth a tenth of a bit for each weight."""
_GUIDED_TRIALS = 4
_SLOW_PENALTY = 1.75
"""The loss of a slow scheme counts this many times, so it is chosen only where no fast one is near in size."""


class Unit(NamedTuple):
    """Matrices that must have one scheme."""

    name: str
    linears: Sequence[Linear]
    holds: tuple[str, ...]
    """The names of the canonical matrices that they are made of."""
    sizes: Mapping[Scheme | None, int]
    """Their bytes in each scheme that the target takes for them."""
    exact: Scheme | None = None
    """The scheme whose codes the source has, if they can be kept."""
    slow: Collection[Scheme] = ()
    """Those that the consumer runs more slowly than their size suggests."""

    @property
    def smallest(self) -> Scheme | None:
        return min(self.sizes, key=self.sizes.__getitem__)


class Option(NamedTuple):
    scheme: Scheme | None
    size: int
    loss: float
    """The KL divergence that it is expected to add, with the penalty of a slow scheme."""


Options = Mapping[str, Sequence[Option]]
"""By unit, from the smallest to the largest."""


def probe_rounding(weight: Tensor) -> Tensor:
    """The quick rounding under which sensitivities are measured."""
    return nearest(weight, _PROBE)


def guessed_options(units: Sequence[Unit]) -> Options:
    """For a plan that reads no weights: all weights count the same, and each further bit halves their error."""

    def loss(unit: Unit, scheme: Scheme | None) -> float:
        weights = sum(linear.weight.size for linear in unit.linears)
        return float(weights * 4.0 ** (-8 * unit.sizes[scheme] / weights))

    return {unit.name: _options(unit, {scheme: loss(unit, scheme) for scheme in unit.sizes}) for unit in units}


def measured_options(units: Sequence[Unit], divergences: Mapping[tuple[str, ...], float]) -> Options:
    """`divergences` has, by what a unit holds, the KL divergence when those matrices alone get `probe_rounding`."""
    options = {}
    for unit in units:
        sample = _sample_of(unit)
        sensitivity = divergences[unit.holds] / (_squared_error(probe_rounding(from_array(sample)), sample) or 1)
        options[unit.name] = _options(unit, {scheme: sensitivity * _error_in(scheme, sample) for scheme in unit.sizes})
    return options


def _options(unit: Unit, losses: Mapping[Scheme | None, float]) -> list[Option]:
    """Without those that are no better than a smaller one."""
    factors: dict[Scheme | None, float] = {**dict.fromkeys(unit.slow, _SLOW_PENALTY), unit.exact: 0}
    every = [Option(scheme, size, factors.get(scheme, 1) * losses[scheme]) for scheme, size in unit.sizes.items()]
    options: list[Option] = []
    for option in sorted(every, key=lambda each: (each.size, each.loss)):
        if not options or option.loss < options[-1].loss:
            options.append(option)
    return options


def _sample_of(unit: Unit) -> Array:
    """Some evenly spread rows. Schemes compare much the same on all of a unit's matrices, so the first is enough."""
    weight = unit.linears[0].weight
    rows = np.linspace(0, weight.rows - 1, max(8, _SAMPLED_WEIGHTS // weight.columns)).astype(int)
    return weight.reshape(weight.rows, weight.columns).take(rows).numpy(F32)


def _error_in(scheme: Scheme | None, sample: Array) -> float:
    """Activations that are rounded to the same grid add about as much again."""
    if scheme is None:
        return 0
    from .algorithms.search import search

    rows = from_array(sample)
    error = _squared_error(search(rows, scheme.weights, Statistics(peak_of([rows]))), sample)
    return 2 * error if scheme.activations else error


def _squared_error(rounded: Tensor, sample: Array) -> float:
    return float(np.square(rounded.numpy(F32) - sample, dtype=F64).sum())


def choose(options: Options, room: int) -> dict[str, Option]:
    """The options with the least loss whose sizes add up to at most `room`. The smallest, if nothing fits.

    One unit can be a third of a model, and then decides what is left for the rest. So each of its options is tried.
    """
    largest = max(options, key=lambda name: options[name][0].size)
    trials = [_greedy({**options, largest: [option]}, room) for option in options[largest]]
    fitting = [trial for trial in trials if size_of(trial) <= room]
    return min(fitting, key=loss_of, default=trials[0])


def _greedy(options: Options, room: int) -> dict[str, Option]:
    """From the smallest options, take again and again the step that fits and saves the most for each byte."""
    chosen = {name: each[0] for name, each in options.items()}
    room -= size_of(chosen)
    steps: list[tuple[float, str, int, int]] = []

    def offer(name: str, start: int) -> None:
        now = options[name][start]
        for end, better in enumerate(options[name][start + 1 :], start + 1):
            heapq.heappush(steps, ((better.loss - now.loss) / (better.size - now.size), name, start, end))

    for name in options:
        offer(name, 0)
    while steps:
        _, name, start, end = heapq.heappop(steps)
        now, better = options[name][start], options[name][end]
        if chosen[name] is now and better.size - now.size <= room:
            room -= better.size - now.size
            chosen[name] = better
            offer(name, end)
    return chosen


def smallest_within(
    options: Options, max_kl: float, most_room: int, measure: Callable[[Choice], float]
) -> dict[str, Option]:
    """The smallest choice for which `measure` gives at most `max_kl`. Failing that, the best within `most_room`.

    Each trial corrects the expected losses by what it measured. If a few of those do not find the size, bisection does.
    """
    best = choose(options, most_room)
    too_small = size_of(choose(options, 0)) - 1
    correction = 1.0
    for trial in itertools.count():
        enough = size_of(best)
        if enough - too_small <= max(1, enough // 100):
            break
        room = _least_room(options, (1 + _CLOSE_ENOUGH) / 2 * max_kl / correction)
        if trial >= _GUIDED_TRIALS or not too_small < room < enough:
            room = (too_small + enough) // 2
        chosen = choose(options, room)
        divergence = measure(schemes_of(chosen))
        if _CLOSE_ENOUGH * max_kl <= divergence <= max_kl:
            return chosen
        if divergence <= max_kl:
            best = chosen
        else:
            too_small = room
        if divergence and loss_of(chosen):
            correction = divergence / loss_of(chosen)
    return best


def _least_room(options: Options, loss: float) -> int:
    """The fewest bytes, to a thousandth, in which `choose` expects to lose no more than `loss`."""
    low = sum(each[0].size for each in options.values()) - 1
    high = sum(each[-1].size for each in options.values())
    while high - low > max(1, high // 1000):
        middle = (low + high) // 2
        if loss_of(choose(options, middle)) <= loss:
            high = middle
        else:
            low = middle
    return high


def schemes_of(chosen: Mapping[str, Option]) -> Choice:
    return {name: option.scheme for name, option in chosen.items()}


def size_of(chosen: Mapping[str, Option]) -> int:
    return sum(option.size for option in chosen.values())


def loss_of(chosen: Mapping[str, Option]) -> float:
    return sum(option.loss for option in chosen.values())
