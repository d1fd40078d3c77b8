"""How many bytes of weights an export holds, from the plan that the export itself would follow."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...canonical.model import Model
from ...canonical.parts.base import distinct
from ...exporters.base import Exporter
from ...exporters.trtllm.mapping import Mapping
from ...runtime_formats.plan import OutputFile
from ...tensors.tensor import Tensor


def tensor_bytes(file: OutputFile) -> int:
    """The size of a safetensors file without its header."""
    is_weights = file.name.endswith(".safetensors")
    return sum(segment.nbytes for segment in file.segments if isinstance(segment, Tensor)) if is_weights else 0


def stage_bytes(model: Model, exporter: Exporter[Any], options: Any) -> list[int]:
    """For each pipeline stage of a TensorRT-LLM checkpoint, the weights of its fullest rank.

    Where all layers after the first are alike, two plans of few layers give the same sums as one of all, far sooner.
    """
    config, stages = model.config, options.pp
    forms = {tuple(spec.shape for spec in layer.tensors(config.hidden_size)) for layer in distinct(config.layers[1:])}
    if len(forms) > 1 or len(config.layers) <= 3 * stages:
        return _planned(model, exporter, options)
    one, two = (_planned(_first_layers(model, each * stages), exporter, options) for each in (1, 2))
    layers = map(len, Mapping(tp=1, pp=stages).stages(len(config.layers)))
    return [first + (count - 1) * (second - first) for first, second, count in zip(one, two, layers, strict=True)]


def _planned(model: Model, exporter: Exporter[Any], options: Any) -> list[int]:
    ranks = list(filter(None, map(tensor_bytes, exporter.plan(model, options, "checkpoint").files)))
    return [max(ranks[first : first + options.tp]) for first in range(0, len(ranks), options.tp)]


def _first_layers(model: Model, count: int) -> Model:
    config = replace(model.config, layers=model.config.layers[:count])
    return replace(model, config=config, tensors={name: model[name] for name in config.shapes()})
