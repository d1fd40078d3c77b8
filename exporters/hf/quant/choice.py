"""Whether a quantised source stays so, and the model that is exported if it does not."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from ....canonical.checkpoint import Checkpoint
from ....canonical.model import DecoderModel, Model
from ....common.errors import UnsupportedError, listing
from ....families.naming import Slot
from ....quantization.conversion import convert, simplified
from ....quantization.grid import Grid
from ....quantization.quantized_tensor import QuantizedTensor, quantized_under
from ....quantization.views import as_quantized, comes_from_codes, is_off_its_grid
from ....runtime_formats.quantized import Decoded, decode, is_in_force, undeclared
from ....runtime_formats.quantized.declaration import SIDE_FILES, stated_in
from ....storage.location import Location
from ....tensors.dtypes import F32
from ....tensors.tensor import Tensor
from ..options import HfOptions
from ..respelled import fit
from .linears import find_linears

INSTEAD = "Use --quant none for floats."


def quantized_checkpoint(model: Model) -> Checkpoint | None:
    """The quantised Hugging Face checkpoint that the model comes from, if any."""
    checkpoint = model.quantization.base or model.checkpoint
    return checkpoint if checkpoint and is_in_force(checkpoint.tensors, checkpoint.fields) else None


def keeps(model: Model, options: HfOptions) -> bool:
    """By default codes are kept, unless an adapter changed them: rounding again would take most of that change away."""
    checkpoint = quantized_checkpoint(model)
    if options.quant == "keep":
        return bool(checkpoint) or comes_from_codes(model.tensors.values())
    if options.quant:
        return False
    if checkpoint:
        return not _has_changed_codes(model)
    if options.engine and model.checkpoint and comes_from_codes(model.checkpoint.tensors.values()):
        return True  # `unpacked_for` has taken them out of their layout.
    return model.layout == "trtllm" and _has_layers_for_codes(model)


def undoes(model: Model, options: HfOptions) -> bool:
    """Whether the checkpoint is to lose its codes and its declaration. One that is left over would stop consumers."""
    if keeps(model, options):
        return False
    if options.quant:
        return True
    checkpoint = model.checkpoint if isinstance(model, DecoderModel) else None
    return bool(checkpoint and stated_in(checkpoint.fields).values)


def _has_changed_codes(model: Model) -> bool:
    """An adapter is merged into the dequantised checkpoint, or into the canonical tensors."""
    if model.as_stored is not None:
        return model.quantization.base is not None
    return any(map(is_off_its_grid, model.tensors.values()))


def _has_layers_for_codes(model: Model) -> bool:
    """A rank's zero points need not be whole numbers, as a folder's are."""
    found = list(quantized_under(model.tensors.values()))
    if not found or any(each.zeros for each in found):
        return False
    try:
        model, family, _ = fit(model.as_decoder())
        slots = family.namings[0].slots(model.config)
        kept_weights({name: tensor for name, _, tensor in slots.write(model.tensors)}, slots)
    except UnsupportedError:
        return False
    return True


def kept_weights(tensors: Mapping[str, Tensor], slots: Mapping[str, Slot] | None) -> dict[str, QuantizedTensor]:
    """The codes and scales of each weight, for a source in another layout. A folder has one scheme and one group."""
    kept: dict[str, QuantizedTensor] = {}
    for name, weight, *_ in find_linears(tensors, slots):
        joined = as_quantized(weight)
        found = joined and simplified(joined)
        if found is None or not scheme_name(found):
            continue
        if any((factors.numpy(F32) != 1).any() for factors in found.input_factors):
            raise UnsupportedError(f"AWQ's factors for the input of {name} have no place in this folder. {INSTEAD}")
        kept[name] = replace(found, input_factors=())
    kinds = {(each.scheme, each.grid.codes) for each in kept.values()}
    lost = [name for name, tensor in tensors.items() if name not in kept and comes_from_codes([tensor])]
    if lost or len(kinds) != 1:
        raise UnsupportedError(
            f"A Hugging Face folder has no layer for the codes of {listing(lost, 2) or 'this source'}. {INSTEAD}"
        )
    if not next(iter(kept.values())).grid.codes.is_integer:
        return kept
    group = math.gcd(*(each.group for each in kept.values()))
    return {name: convert(each, replace(each.grid, rows=1, columns=group)) or each for name, each in kept.items()}


def scheme_name(weight: QuantizedTensor) -> str:
    """That of the scheme under which a folder holds its codes. Empty if there is none."""
    grid = weight.grid
    if not grid.codes.is_integer:
        return weight.scheme.name if "hf" in weight.scheme.targets else ""
    if weight.minimums or isinstance(grid.scales, Grid):
        return ""
    return {4: "int4-group", 8: "int8"}.get(grid.codes.bits, "")


def decoded(checkpoint: Checkpoint, folder: Location | None) -> Decoded:
    return decode(checkpoint.tensors, checkpoint.fields, folder, checkpoint.where, by_name=checkpoint.reading is None)


def with_floats(model: Model, checkpoint: Checkpoint) -> Model:
    """The model with a checkpoint that holds no codes and declares none."""
    found = decoded(checkpoint, model.folder)
    files = (*checkpoint.weight_files, *SIDE_FILES)
    floats, _ = found.floats_for(checkpoint.reading.slots if checkpoint.reading else {})
    plain = replace(checkpoint, config=undeclared(checkpoint.config), tensors=floats, weight_files=files)
    tensors = model.tensors if isinstance(model, DecoderModel) else plain.tensors
    return replace(model, checkpoint=plain, tensors=tensors, warnings=(*model.warnings, *found.losses()))
