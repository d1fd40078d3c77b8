"""How many bytes of weights an export holds, from the plan that the export itself would follow.

Where many layers are alike, two plans of few layers give the same sums as one of all, far sooner.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from ...canonical.model import DecoderModel, Model
from ...canonical.parts.base import distinct
from ...exporters.base import AnyExporter
from ...exporters.trtllm.mapping import Mapping
from ...runtime_formats.plan import OutputFile
from ...runtime_formats.quantized.form import MODELOPT_FILE, Form, declared_form
from ...tensors.tensor import Tensor

_FEW_LAYERS = 3


class Folder(NamedTuple):
    weight_bytes: int
    config: dict[str, Any]
    form: Form
    warnings: Sequence[str]


class Ranks(NamedTuple):
    stage_bytes: list[int]
    """For each pipeline stage, the weights of its fullest rank."""
    warnings: Sequence[str]


def folder_of(model: Model, exporter: AnyExporter, options: Any) -> Folder:
    """A Hugging Face folder. Kept codes are planned whole: their scales belong to no layer that is known here."""
    if not isinstance(model, DecoderModel) or options.quant == "keep":
        return _planned_folder(model, exporter, options)
    layers = model.config.layers
    alike = len(list(itertools.takewhile(lambda layer: layer == layers[-1], reversed(layers))))
    if alike <= _FEW_LAYERS:
        return _planned_folder(model, exporter, options)
    before = len(layers) - alike
    one, two = (_planned_folder(_first_layers(model, before + each), exporter, options) for each in (1, 2))
    return two._replace(weight_bytes=_extended(one.weight_bytes, two.weight_bytes, alike))


def ranks_of(model: DecoderModel, exporter: AnyExporter, options: Any) -> Ranks:
    """A TensorRT-LLM checkpoint."""
    config, stages = model.config, options.pp
    forms = {tuple(spec.shape for spec in layer.tensors(config.hidden_size)) for layer in distinct(config.layers[1:])}
    if len(forms) > 1 or len(config.layers) <= _FEW_LAYERS * stages:
        return _planned_stages(model, exporter, options)
    one, two = (_planned_stages(_first_layers(model, each * stages), exporter, options) for each in (1, 2))
    layers = map(len, Mapping(tp=1, pp=stages).stages(len(config.layers)))
    return two._replace(stage_bytes=list(map(_extended, one.stage_bytes, two.stage_bytes, layers)))


def _extended(with_one: int, with_two: int, layers: int) -> int:
    return with_one + (layers - 1) * (with_two - with_one)


def _planned_folder(model: Model, exporter: AnyExporter, options: Any) -> Folder:
    plan = exporter.plan(model, options, "folder")
    configs = {
        file.name: json.loads(cast(bytes, file.segments[0]))
        for file in plan.files
        if file.name in ("config.json", MODELOPT_FILE)
    }
    form = declared_form(configs["config.json"], configs.get(MODELOPT_FILE))
    return Folder(sum(map(_tensor_bytes, plan.files)), configs["config.json"], form, plan.warnings)


def _planned_stages(model: Model, exporter: AnyExporter, options: Any) -> Ranks:
    plan = exporter.plan(model, options, "checkpoint")
    ranks = list(filter(None, map(_tensor_bytes, plan.files)))
    return Ranks([max(ranks[first : first + options.tp]) for first in range(0, len(ranks), options.tp)], plan.warnings)


def _tensor_bytes(file: OutputFile) -> int:
    """The size of a safetensors file without its header."""
    is_weights = file.name.endswith(".safetensors")
    return sum(segment.nbytes for segment in file.segments if isinstance(segment, Tensor)) if is_weights else 0


def _first_layers(model: DecoderModel, count: int) -> DecoderModel:
    """Its checkpoint is cut too, so that a folder still keeps the form of its source."""
    config = replace(model.config, layers=model.config.layers[:count])
    tensors, checkpoint = {name: model[name] for name in config.shapes()}, model.as_stored
    if checkpoint and (reading := checkpoint.reading):
        later = {name for name, slot in reading.slots.items() if (slot.specs[0].layer or 0) >= count}
        stored = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in later}
        checkpoint = replace(checkpoint, tensors=stored, reading=replace(reading, config=config, tensors=tensors))
    return replace(model, config=config, tensors=tensors, checkpoint=checkpoint)
