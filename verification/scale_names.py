"""Part of step 2: whether a Hugging Face folder has each scale that it declares, under the name that engines ask for.

weightcast's reader takes any tool's name for a scale. An engine takes only that of the declared layout, and where it
finds none, it may go on with a scale of 1 or with memory that nothing has filled.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..canonical.checkpoint import WIDE_FLOATS, Checkpoint
from ..canonical.model import Model
from ..canonical.parts.attention import Attention
from ..common.errors import listing
from ..common.fields import Fields
from ..quantization.grid import Grid
from ..quantization.schemes import SCHEMES, Scheme
from ..runtime_formats.checks import AGAIN
from ..runtime_formats.quantized.declaration import stated_in
from ..runtime_formats.quantized.form import BLOCKS, MODELOPT, MODELOPT_FILE, declared_form
from ..runtime_formats.text import read_fields
from .export import Export

_CODES = (".weight", ".weight_packed")


def lacking_scales(export: Export, source: Model | None) -> Iterator[str]:
    """A scale that the source lacks too is no fault of the export."""
    if source is None or not (lacking := _lacking(export.model)):
        return
    inherited = set(_lacking(source))
    if lacking := [name for name in lacking if name not in inherited]:
        yield f"{export.location} declares scales that it does not hold: {listing(lacking)}. {AGAIN}"


def _lacking(model: Model) -> list[str]:
    checkpoint = model.checkpoint
    if checkpoint is None or model.folder is None:
        return []
    side_file = model.folder / MODELOPT_FILE
    side = read_fields(side_file) if side_file.is_file() else Fields({}, MODELOPT_FILE)
    form = declared_form(checkpoint.config, side.values or None)
    scheme = SCHEMES.get(form.scheme)
    if scheme is None:
        return []
    kinds = _kinds_of_scale(scheme, form.layout)
    names = [f"{module}.{kind}" for module in _quantised_modules(checkpoint) for kind in kinds]

    stated = stated_in(Fields(checkpoint.config, "The config"))
    declares_cache = stated.raw("kv_cache_scheme") or side.section("quantization").raw("kv_cache_quant_algo")
    is_calibrated = scheme.needs_data or any(name.endswith((".k_scale", ".v_scale")) for name in checkpoint.tensors)
    if declares_cache and is_calibrated:
        names += _cache_scales(checkpoint, form.layout)
    return [name for name in names if name not in checkpoint.tensors]


def _quantised_modules(checkpoint: Checkpoint) -> Iterator[str]:
    for name, tensor in checkpoint.tensors.items():
        if name.endswith(_CODES) and len(tensor.shape) == 2 and tensor.dtype not in WIDE_FLOATS:
            yield name.rpartition(".")[0]


def _kinds_of_scale(scheme: Scheme, layout: str) -> list[str]:
    """The last part of the name of each scale that a quantised module has."""
    if layout == BLOCKS:
        return ["weight_scale_inv"]
    of_weights, of_input = ["weight_scale"], "input_scale"
    if isinstance(scheme.weights.scales, Grid) and layout == MODELOPT:
        of_weights.append("weight_scale_2")
    elif isinstance(scheme.weights.scales, Grid):
        of_weights.append("weight_global_scale")
        of_input = "input_global_scale"
    return [*of_weights, of_input] if scheme.needs_data else of_weights


def _cache_scales(checkpoint: Checkpoint, layout: str) -> Iterator[str]:
    """ModelOpt has them on the projections of keys and values, and compressed-tensors on the attention."""
    slots = checkpoint.reading.slots if checkpoint.reading else {}
    for name, slot in slots.items():
        if any(spec.module == f"{Attention.NAME}.k" and spec.kind == "weight" for spec in slot.specs):
            attention = name.rsplit(".", 2)[0]
            for part in "kv":
                owner = f"{attention}.{part}_proj" if layout == MODELOPT else attention
                yield f"{owner}.{part}_scale"
