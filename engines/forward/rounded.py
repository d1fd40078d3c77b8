"""The forward pass with activations and the kv cache rounded as a GPU's quantised kernels round them."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Executor

import numpy as np

from ...canonical.model import Model
from ...canonical.parts.attention import Attention
from ...tensors.compose import from_array
from ...tensors.dtypes import E4M3, F32, Array
from ...tensors.quantize import FP8_LIMIT, NVFP4_LIMIT, quantize, to_nvfp4
from ...tensors.quantized import Parts, Quantized
from ...tensors.quantized_views import parts_of, quantized_under
from ...tensors.schemes import SCHEMES
from ...tensors.tensor import Tensor
from . import NumpySession
from .state import State
from .weights import Weights


def rounded_at_run_time(model: Model) -> list[str]:
    """What a GPU rounds when it runs this model, in words."""
    kinds = {_input_scheme(each.parts) for each in quantized_under(model.tensors.values())}
    return [*(["activations"] if kinds - {None} else []), *(["the kv cache"] if model.quantization.kv_scales else [])]


def _input_scheme(parts: Parts) -> str | None:
    """How a kernel rounds the activations that meet this weight, if it does."""
    is_weight_only = parts.weight_only or (parts.scheme == "nvfp4" and not parts.input_scales)
    return None if is_weight_only else SCHEMES[parts.scheme].activations


class RoundedSession(NumpySession):
    def __init__(self, model: Model, pool: Executor | None) -> None:
        self._kv_scales = {
            f"layers.{layer}.{Attention.NAME}.{part}": scale
            for layer, scales in model.quantization.kv_scales.items()
            for part, scale in zip("kv", scales, strict=True)
        }
        super().__init__(model, 0, pool)
        self._weights = _RoundingWeights(model, 0, pool)

    def reset(self) -> None:
        super().reset()
        self._state = _RoundingState(self._kv_scales)


class _RoundingWeights(Weights):
    def product(self, name: str, x: Array, by_tokens: bool = False) -> Array:
        weight = self._model[name]
        parts = parts_of(weight) or next((each.parts for each in quantized_under([weight])), None)
        return super().product(name, _rounded(x, parts) if parts and np.isfinite(x).all() else x, by_tokens)


def _rounded(x: Array, parts: Parts) -> Array:
    kind, tokens = _input_scheme(parts), from_array(np.ascontiguousarray(x, F32))
    if kind is None:
        return x
    scale = max((scale.numpy(F32).item() for scale in parts.input_scales), default=None)
    if kind == "nvfp4":
        return Quantized(to_nvfp4(tokens, from_array(np.array((scale or 0) * NVFP4_LIMIT, F32)))).numpy()
    if scale is not None:
        return _to_fp8(x, scale)
    if kind == "fp8-tensor":
        return _to_fp8(x, float(np.abs(x).max()) / FP8_LIMIT or 1.0)
    group = parts.group if kind == "fp8-group" else tokens.columns
    return Quantized(Parts("fp8", *quantize(tokens, "fp8", group), group)).numpy()


def _to_fp8(x: Array, scale: float) -> Array:
    """The kernels saturate."""
    return np.asarray(np.clip(x / F32.type(scale), -FP8_LIMIT, FP8_LIMIT).astype(E4M3).astype(F32) * F32.type(scale))


class _RoundingState(State):
    def __init__(self, scales: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._scales = scales

    def cached(self, name: str, new: Array) -> Array:
        scale = self._scales.get(name)
        return super().cached(name, _to_fp8(new, scale.numpy(F32).item()) if scale else new)
