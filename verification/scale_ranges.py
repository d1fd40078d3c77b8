"""Part of step 4: whether the calibrated scales of activations and of the kv cache fit the values that they meet.

The source has no such scales to compare with. But a scale implies a peak, and the prompt shows roughly where that is.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..canonical.model import DecoderModel
from ..canonical.parts.attention import Attention
from ..engines.forward.weights import Hooks
from ..quantization.grid import Grid
from ..quantization.quantized_tensor import quantized_under
from ..quantization.schemes import FP8_TENSOR
from ..runtime_formats.checks import AGAIN
from ..tensors.dtypes import F32, Array
from ..tensors.tensor import Tensor

_USUAL = (2.0**-5, 2.0**2)
"""The share of a scale's range that the prompt usually fills. Calibration text has peaks of a like size."""
_POSSIBLE = (2.0**-12, 2.0**5)
"""Some inputs have rare spikes, which only one of the two texts may hold."""
_FITTING = (2.0**-2, 2.0**2)
_UNCALIBRATED = 1.0


class _Use(NamedTuple):
    name: str
    peak: float
    """The largest magnitude that the prompt gave."""
    scale: float
    largest: float
    """The largest magnitude that the scale allows."""

    @property
    def share(self) -> float:
        return self.peak / self.largest if self.largest > 0 else np.inf

    @property
    def seems_inverted(self) -> bool:
        """Whether its reciprocal would fit."""
        return _is_within(self.share * self.scale**2, _FITTING)


class ScaleRanges:
    """Watches a model's forward pass, and then judges its scales."""

    def __init__(self, model: DecoderModel) -> None:
        self._model = model
        self._peaks: dict[str, float] = {}

    def watching(self, hooks: Hooks) -> Hooks:
        """Hooks that note each peak before they do what `hooks` do."""

        def noting(hook: Callable[[str, Array], Array]) -> Callable[[str, Array], Array]:
            def note(name: str, values: Array) -> Array:
                self._peaks[name] = max(float(np.abs(values).max()), self._peaks.get(name, 0.0))
                return hook(name, values)

            return note

        return Hooks(noting(hooks.on_input), noting(hooks.on_cache))

    def faults(self, source: DecoderModel) -> Iterator[str]:
        """Scales that the source has too were kept, and are not judged here."""
        kept = {_UNCALIBRATED, *map(_value, _scales_of(source))}
        for what, uses in (("the input", self._input_uses()), ("the kv cache", self._cache_uses())):
            for use in _misfits([use for use in uses if use.scale not in kept and use.peak > 0]):
                yield (
                    f"The scale of {what} of {use.name} is {use.scale:.3g}, for values up to {use.largest:.3g}, but "
                    f"the prompt's reach {use.peak:.3g}. {AGAIN} If it fails again, calibrate on more varied text."
                )

    def _input_uses(self) -> list[_Use]:
        """Engines give a layer's experts the largest of their scales, so those are judged together."""
        uses: dict[tuple[int | None, str], list[_Use]] = {}
        reached = (spec for spec in self._model.config.tensors() if spec.name in self._peaks)
        for spec in reached:
            for weight in quantized_under([self._model[spec.name]]):
                if (grid := weight.scheme.activations) and weight.input_scales:
                    use = self._use(spec.name, max(weight.input_scales, key=_value), grid)
                    uses.setdefault((spec.layer, spec.module), []).append(use)
        return list(map(_widest, uses.values()))

    def _cache_uses(self) -> list[_Use]:
        """Keys and values that share a scale are judged together."""
        uses: dict[tuple[int, float], list[_Use]] = {}
        for layer, scales in self._model.quantization.kv_scales.items():
            for part, scale in zip("kv", scales, strict=True):
                if (name := f"layers.{layer}.{Attention.NAME}.{part}") in self._peaks:
                    uses.setdefault((layer, _value(scale)), []).append(self._use(name, scale, FP8_TENSOR))
        return list(map(_widest, uses.values()))

    def _use(self, name: str, scale: Tensor, grid: Grid) -> _Use:
        largest = _value(scale) * grid.codes.limit
        if isinstance(grid.scales, Grid):
            largest *= grid.scales.codes.limit
        return _Use(name.removesuffix(".weight"), self._peaks[name], _value(scale), largest)


def _widest(uses: list[_Use]) -> _Use:
    return max(uses, key=lambda use: use.scale)._replace(peak=max(use.peak for use in uses))


def _misfits(uses: list[_Use]) -> list[_Use]:
    """An unusual share is a fault if the median is unusual too, if it is impossible, or if the scale is inverted."""
    unusual = [use for use in uses if not _is_within(use.share, _USUAL)]
    if unusual and not _is_within(statistics.median(use.share for use in uses), _USUAL):
        return unusual
    return [use for use in unusual if use.seems_inverted or not _is_within(use.share, _POSSIBLE)]


def _is_within(share: float, bounds: tuple[float, float]) -> bool:
    return bounds[0] <= share <= bounds[1]


def _scales_of(model: DecoderModel) -> Iterator[Tensor]:
    for weight in quantized_under(model.tensors.values()):
        yield from weight.input_scales
    for scales in model.quantization.kv_scales.values():
        yield from scales


def _value(scale: Tensor) -> float:
    return float(scale.numpy(F32).item())
