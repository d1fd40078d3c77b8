"""What `inspect` says of each engine: the table's cells for one model, found from its names and shapes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ....canonical.model import DecoderModel, Model
from ....common.errors import InputError
from ....families import portable_config
from ....quantization.schemes import SCHEMES, offered_by
from ....runtime_formats.quantized.form import FLOATS, Form
from ....tensors.dtypes import BF16
from ...serving.cells import engines_for
from ..engines import Folder
from ..form import stored_form
from ..options import HfOptions
from ..pytorch_backend import class_refusal
from ..respelled import fit
from .arrangement import Shape, arrange
from .choice import quantized_checkpoint
from .kinds import experts_stored, kinds_of, with_one_expert
from .linears import find_linears
from .moving import source_folder


def quants_by_engine(model: Model) -> dict[str, tuple[str, ...]]:
    """The values of --quant that each engine takes. "keep" is listed only if the source loads as it is."""
    config, names = _folder(model)
    checkpoint = quantized_checkpoint(model)
    source = source_folder(model, checkpoint) if checkpoint else None
    shapes, kinds = _shapes(model), kinds_of(config, names)
    experts = experts_stored(names)

    def quants(engine: str) -> Iterator[str]:
        if engine == "trtllm" and class_refusal(config):
            return
        if source and not source.refusal(engine):
            yield "keep"
        if not Folder.of(config, Form(FLOATS, FLOATS), {}).refusal(engine):
            yield "none"
        for scheme in map(SCHEMES.__getitem__, offered_by("hf") if shapes else ()):
            try:
                arrange(scheme.name, engine, kinds, experts).fitted(scheme, shapes, BF16)
            except InputError:
                continue
            if isinstance(model, DecoderModel) or not scheme.needs_data:
                yield scheme.name

    return {engine: tuple(quants(engine)) for engine in engines_for("hf")}


def _folder(model: Model) -> tuple[Mapping[str, Any], list[str]]:
    """The config and the names of the tensors that an export would have."""
    if checkpoint := stored_form(model, HfOptions()):
        return portable_config(checkpoint.config), list(with_one_expert(checkpoint.tensors))
    form, family, keys = fit(model.as_decoder())
    return portable_config(keys), list(family.namings[0].slots(form.config))


def _shapes(model: Model) -> Counter[Shape]:
    """Of the matrices that would be rounded. It is empty if they are unknown, or none can be."""
    shapes = Counter[Shape]()
    if not isinstance(model, DecoderModel):
        counts = Counter(tensor.shape for tensor in model.tensors.values())
        for shape in {each.weight.shape for each in find_linears(with_one_expert(model.tensors), None)}:
            shapes[shape[-2], shape[-1]] += counts[shape] * math.prod(shape[:-2])
    elif not _is_stored_in_by_out(model):
        by_layer = [specs for layer, specs in model.config.tensor_groups if layer is not None]
        groups = {id(specs): specs for specs in by_layer}  # Equal layers share their list.
        for group, layers in Counter(map(id, by_layer)).items():
            for spec in groups[group]:
                if spec.in_layer(0).is_layer_matrix:
                    shapes[spec.shape[0], spec.shape[1]] += layers
    return shapes


def _is_stored_in_by_out(model: DecoderModel) -> bool:
    """As GPT-2 is, which --quant refuses."""
    reading = model.checkpoint.reading if model.checkpoint else None
    if reading is None or model.checkpoint is None:
        return False
    slots = (reading.slots.get(name) for name in with_one_expert(model.checkpoint.tensors))
    return any(slot and slot.is_transposed and slot.specs[0].expert is None for slot in slots)
