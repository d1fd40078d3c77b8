"""A file as a model: the one that llama.cpp computes, or the one that the file was made from."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ...canonical.config import Config
from ...canonical.model import DecoderModel
from ...common.coded import Coded
from ...common.errors import UnsupportedError, listing
from ...families.naming import Slot
from ...families.rules import Draft
from ...quantization.packing.ggml import type_name
from ...storage.location import Location
from ...tensors.dtypes import BF16, F16, DType
from ...tensors.tensor import Tensor
from ..base import Overrides
from ..common.assemble import Expected, as_one_rank, assemble
from ..common.overrides import apply_overrides
from .architectures import ARCHITECTURES
from .card import read_card
from .file import ModelFile
from .names import names_in, with_whole_expansions
from .ollama import OTHER_MODALITIES
from .original import as_made
from .positions import rope_pattern
from .rules import sizes
from .scales import with_matrix_scales
from .text import with_text
from .unread import judge_unread_keys, refuse_other_tasks


def read(location: Location, overrides: Overrides) -> DecoderModel:
    """`--set KEY=null` removes one of the file's own keys. Every other is a key of the model's config."""
    file = ModelFile(location, without=[key for key, value in overrides.items() if value is None])
    overrides = {key: value for key, value in overrides.items() if key not in file.removed}
    model = apply_overrides(as_made(as_computed(file), file, overrides), overrides)
    return replace(model, card=read_card(file.all_keys))


def as_computed(file: ModelFile) -> DecoderModel:
    """By llama.cpp's rules."""
    architecture = ARCHITECTURES.get(file.architecture)
    if architecture is None:
        raise UnsupportedError(
            f"{file.origin} has the architecture {file.architecture!r:.60}, which weightcast does not read. Use the "
            f"checkpoint that it was made from. Known: {listing(sorted(ARCHITECTURES), 100)}."
        )
    refuse_other_tasks(file)
    _refuse_rotated_weights(file)
    draft = Draft(architecture.fixed)
    for rule in (sizes, *architecture.rules, rope_pattern):
        rule(file, draft)
    config = draft.config()
    naming = names_in(file, architecture.names).adapted(config)
    warnings = (*judge_unread_keys(file, config), *_leave_out_other_parts(file))
    slots = naming.slots(config.with_head(tied=False))
    tensors = as_one_rank(_in_slot_shapes(file, config, slots))
    model = assemble(
        config, Expected(naming, slots), tensors, where=file.origin, layout="gguf", family=architecture.family
    )
    model = replace(model, warnings=(*model.warnings, *warnings), source_dtype=_dtype(file))
    return with_text(model, file)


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


def _in_slot_shapes(file: ModelFile, config: Config, slots: Mapping[str, Slot]) -> dict[str, Tensor]:
    """Some vectors are stored as a row for each head or group, and llama-quantize drops leading axes of length 1."""
    tensors = with_whole_expansions(with_matrix_scales(file.tensors, slots), config)
    for name, slot in slots.items():
        tensor, shape = tensors.get(name), slot.shape
        lengths = [length for length in shape if length > 1]
        if tensor and tensor.shape != shape and lengths == [tensor.size]:
            tensors[name] = tensor.reshape(*shape)
    return tensors


def _dtype(file: ModelFile) -> DType:
    """That of most values. Blocks count as fp16, which is what their scales are; Gemma overflows it when it runs."""
    quantized = BF16 if file.architecture.startswith("gemma") else F16
    sizes: Counter[DType] = Counter()
    for tensor in file.tensors.values():
        sizes[quantized if type_name(tensor) else tensor.dtype] += tensor.size
    return sizes.most_common(1)[0][0]
