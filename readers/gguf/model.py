"""A file as a model: the one that llama.cpp computes, or the one that the file was made from."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ...canonical.model import DecoderModel
from ...common.coded import Coded
from ...common.errors import UnsupportedError, listing
from ...families.rules import Draft
from ...quantization.packing.ggml import type_name
from ...storage.location import Location
from ...tensors.dtypes import BF16, F16, DType
from ..base import Overrides
from ..common.assemble import Expected, as_one_rank, assemble
from ..common.overrides import apply_overrides
from . import model_file
from .architectures import ARCHITECTURES
from .card import read_card
from .draft import read_drafts
from .file import ModelFile
from .names import in_slot_shapes, names_in
from .ollama import OTHER_MODALITIES
from .original import as_made
from .pooling import take_pooling, with_pair_template
from .positions import rope_pattern
from .rules import sizes
from .text import with_text
from .unread import judge_unread_keys, refuse_encoders


def read(location: Location, overrides: Overrides) -> DecoderModel:
    """`--set KEY=null` removes one of the file's own keys. Every other is a key of the model's config."""
    file = ModelFile(model_file(location), without=[key for key, value in overrides.items() if value is None])
    overrides = {key: value for key, value in overrides.items() if key not in file.removed}
    model = apply_overrides(as_made(as_computed(file), file, overrides), overrides)
    return replace(with_pair_template(model), card=read_card(file.all_keys))


def as_computed(file: ModelFile) -> DecoderModel:
    """By llama.cpp's rules."""
    architecture = ARCHITECTURES.get(file.architecture)
    if architecture is None:
        raise UnsupportedError(
            f"{file.origin} has the architecture {file.architecture!r:.60}, which weightcast does not read. Use the "
            f"checkpoint that it was made from. Known: {listing(sorted(ARCHITECTURES), 100)}."
        )
    refuse_encoders(file)
    pooling, checks = take_pooling(file)
    _refuse_rotated_weights(file)
    stated = Draft(architecture.fixed)
    for rule in (sizes, *architecture.rules, rope_pattern):
        rule(file, stated)
    config = stated.config()
    naming = names_in(file, architecture.names).adapted(config)
    everything = dict(file.tensors)
    warnings = (*judge_unread_keys(file, config), *_leave_out_other_parts(file))
    slots = naming.slots(config.with_head(tied=False))
    tensors = as_one_rank(in_slot_shapes(file.tensors, slots, range(len(config.layers))))
    model = assemble(
        config, Expected(naming, slots), tensors, where=file.origin, layout="gguf", family=architecture.family
    )
    model = replace(model, warnings=(*model.warnings, *warnings), source_dtype=_dtype(file))
    drafts = read_drafts(file, everything, model, naming)
    return with_text(replace(model, pooling=pooling, drafts=drafts, checks=(*model.checks, *checks)), file)


def _leave_out_other_parts(file: ModelFile) -> Iterator[str]:
    """Removes the tensors that are no part of the text model from `file`, and says so."""
    drafting = "|".join(["mtp", *(rf"blk\.{block}" for block in range(file.layers, file.blocks))])
    parts = {"the layers that draft tokens": rf"({drafting})\.", "the parts for images and sound": OTHER_MODALITIES}
    for part, pattern in parts.items():
        if names := list(filter(re.compile(pattern).match, file.tensors)):
            for name in names:
                del file.tensors[name]
            yield Coded(
                "text-model-only",
                f"Only the text model of {file.origin} is read, so {part} are left out: {listing(names, 2)}.",
            )


def _refuse_rotated_weights(file: ModelFile) -> None:
    if rotated := [key for key in file.all_keys.values if key.startswith("prism.hadamard.")]:
        raise UnsupportedError(f"{file.origin} has rotated weights ({rotated[0]:.60}). Give another file of the model.")


def _dtype(file: ModelFile) -> DType:
    """That of most values. Blocks count as fp16, which is what their scales are; Gemma overflows it when it runs."""
    quantized = BF16 if file.architecture.startswith("gemma") else F16
    sizes: Counter[DType] = Counter()
    for tensor in file.tensors.values():
        sizes[quantized if type_name(tensor) else tensor.dtype] += tensor.size
    return sizes.most_common(1)[0][0]
