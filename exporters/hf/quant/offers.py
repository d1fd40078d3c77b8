"""What `inspect` says of each engine: the table's cells for one model, found from its names and shapes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ....canonical.model import DecoderModel, Model
from ....common.errors import InputError
from ....quantization.schemes import SCHEMES, offered_by
from ....tensors.dtypes import BF16
from ...serving.cells import engines_for
from ..form import stored_form
from ..options import HfOptions
from ..pytorch_backend import class_refusal
from ..respelled import fit
from .arrangement import Shape, arrange
from .choice import quantized_checkpoint
from .kinds import experts_stored, kinds_of
from .linears import find_linears
from .moving import source_folder


def quants_by_engine(model: Model) -> dict[str, tuple[str, ...]]:
    """The values of --quant that each engine takes. "keep" is listed only if the source loads as it is."""
    config, names = _folder(model)
    source = quantized_checkpoint(model)
    shapes, kinds = _shapes(model), kinds_of(config, names)
    experts = experts_stored(names)

    def quants(engine: str) -> Iterator[str]:
        if engine == "trtllm" and class_refusal(config):
            return
        if source and not source_folder(model, source).refusal(engine):
            yield "keep"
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
        return checkpoint.config, list(checkpoint.tensors)
    form, family, keys = fit(model.as_decoder())
    return keys, list(family.namings[0].slots(form.config))


def _shapes(model: Model) -> Counter[Shape]:
    """Of the matrices that would be rounded. It is empty if they are unknown, or none can be."""
    if not isinstance(model, DecoderModel):
        stored = [each.weight for each in find_linears(model.tensors, None)]
        return Counter((weight.shape[-2], weight.shape[-1]) for weight in stored)
    reading = model.checkpoint.reading if model.checkpoint else None
    slots = reading.slots.values() if reading else ()
    if any(slot.is_transposed and slot.specs[0].expert is None for slot in slots):
        return Counter()
    return Counter((spec.shape[0], spec.shape[1]) for spec in model.config.tensors() if spec.is_layer_matrix)
