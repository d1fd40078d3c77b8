"""`--quant auto`: NVFP4, FP8 or floats for each module, declared as ModelOpt's MIXED_PRECISION."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from ....canonical.model import Model
from ....common.errors import InputError, UnsupportedError
from ....quantization.budget import Unit
from ....quantization.policy import Linear
from ....quantization.quantized_tensor import QuantizedTensor
from ....quantization.schemes import SCHEMES, Scheme
from ....quantization.stage import quantize
from ....runtime_formats.quantized.layouts import Exclusions, ModelOpt
from ....tensors.dtypes import DType
from ..contents import Contents
from ..options import HfOptions
from .rounding import without_excluded
from .storing import store

_BITS = {"nvfp4": 4.5, "fp8-static": 8}
_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text")
"""Those for which TensorRT-LLM was seen to give each module its own scheme. Its experts ignore a mix."""


class _Mixed(ModelOpt):
    def __init__(self, schemes: Mapping[str, Scheme]) -> None:
        """`schemes` has that of each quantised module."""
        self._schemes = schemes

    def side_file(self, example: QuantizedTensor, excluded: Exclusions, kv_cache: bool) -> dict[str, Any]:
        file = super().side_file(example, excluded, kv_cache)
        layers = {}
        for module, scheme in self._schemes.items():
            group = {"group_size": scheme.weights.columns} if scheme.weights.columns else {}
            layers[module] = {"quant_algo": scheme.algorithm, **group}
        file["quantization"] |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        file["quantization"].pop("group_size", None)
        return file

    def declare(self, example: QuantizedTensor, excluded: Exclusions, kv_cache: bool) -> dict[str, Any]:
        file = self.side_file(example, excluded, kv_cache)
        return {**file["quantization"], "producer": file["producer"], "quant_method": "modelopt"}


def mix_linears(contents: Contents, model: Model, options: HfOptions, dtype: DType) -> list[Unit]:
    """Round the linear modules in `contents` as the model's choice says, and return what there is to choose from."""
    if (model_type := contents.config.get("model_type")) not in _MODEL_TYPES:
        raise UnsupportedError(
            f"--quant auto writes mixes of {', '.join(_MODEL_TYPES)}, and this model is {model_type}. "
            "Name one scheme with --quant, and any modules to leave in floats with --quant-exclude."
        )
    if options.engine != "trtllm":
        raise InputError("--quant auto writes a mix for TensorRT-LLM, which transformers misreads. Add --for trtllm.")
    linears, _ = without_excluded(contents, options.quant_exclude)
    by_unit = defaultdict(list)
    for linear in linears:
        by_unit[linear.unit].append(linear)
    units = [_unit(name, members, dtype) for name, members in by_unit.items()]
    choice = {unit.name: model.quantization.choice.get(unit.name, unit.smallest) for unit in units}
    rounded = quantize(linears, lambda each: choice[each.unit], model.quantization.measurements, options.method)
    if rounded:
        modules = {name: {name: weight} for name, weight in rounded.items()}
        layout = _Mixed({name.removesuffix(".weight"): weight.scheme for name, weight in rounded.items()})
        store(contents, layout, modules, cache_scales={}, kv_cache=False)
    return units


def _unit(name: str, linears: Sequence[Linear], dtype: DType) -> Unit:
    weights = sum(each.weight.size for each in linears)
    sizes: dict[Scheme | None, int] = {None: weights * dtype.itemsize}
    for scheme in map(SCHEMES.__getitem__, _BITS):
        if all(each.weight.columns % (scheme.weights.columns or 1) == 0 for each in linears):
            sizes[scheme] = int(weights * _BITS[scheme.name]) // 8
    return Unit(name, linears, tuple(dict.fromkeys(chain(*(each.inputs for each in linears)))), sizes)
