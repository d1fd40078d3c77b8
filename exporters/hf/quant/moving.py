"""Moving a source's codes into a layout that an engine loads. No value changes, or the export is refused."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ....canonical.checkpoint import Checkpoint
from ....canonical.model import DecoderModel, Model
from ....common.errors import UnsupportedError
from ....quantization.conversion import convert
from ....quantization.grid import INT4, UINT4_MIDDLE
from ....quantization.packing.bit_fields import shifted
from ....quantization.quantized_tensor import QuantizedTensor
from ....quantization.schemes import SCHEMES
from ....quantization.stage import shared_scales
from ....runtime_formats.quantized import scales_warning, without_losses
from ....runtime_formats.quantized.form import MODELOPT_FILE, OTHER, declared_form
from ....runtime_formats.quantized.layouts import CompressedTensors, ModelOpt
from ....runtime_formats.quantized.module import reciprocal
from ....runtime_formats.text import read_json
from ....tensors.dtypes import BF16, F16, F32, I8, Array, DType, name_of
from ....tensors.tensor import Recoded, Tensor
from ...serving.table import ENGINES
from ..contents import Contents
from ..engines import Folder
from .arrangement import Arrangement, arrange
from .choice import decoded, kept_weights, quantized_checkpoint, scheme_name, with_floats
from .kinds import experts_stored, kinds_of
from .linears import fused_name
from .storing import store


def unpacked_for(model: Model, engine: str) -> Model:
    """The model with its codes out of their layout, if the engine does not load that one. `move` packs them again."""
    checkpoint = quantized_checkpoint(model)
    if checkpoint is None:
        return model
    source = source_folder(model, checkpoint)
    if source.form.layout == OTHER or not source.layout_refusal(engine):
        return model
    if model.quantization.base:
        raise _refusal(engine, "the adapter changes the quantised matrices")
    try:
        found = decoded(checkpoint, model.folder)
    except UnsupportedError:  # The finished folder is refused, with the engines that do load it.
        return model
    if not found.modules:
        return model
    model = with_floats(model, checkpoint)
    warnings = without_losses(model.warnings)
    of_the_cache = [name for name in found.run_time_scales if name.endswith((".k_scale", ".v_scale", ".kv_scale"))]
    if of_the_cache and not isinstance(model, DecoderModel):
        warnings += (scales_warning(len(of_the_cache)),)
    return replace(model, warnings=warnings)


def source_folder(model: Model, checkpoint: Checkpoint) -> Folder:
    """The source, as an engine sees it."""
    side = model.folder / MODELOPT_FILE if model.folder else None
    form = declared_form(checkpoint.config, read_json(side) if side and side.is_file() else None)
    return Folder.of(checkpoint.config, form, checkpoint.tensors)


def move(contents: Contents, model: Model, engine: str | None, dtype: DType) -> None:
    """Store the quantised weights of `contents` in the layout for `engine`. `dtype` is the folder's."""
    kept = kept_weights(contents.tensors, contents.slots)
    if engine:
        kept = _with_shared_scales(kept, contents, engine)
    first = next(iter(kept))
    kinds = kinds_of(contents.config, contents.tensors)
    arranged = arrange(scheme_name(kept[first]), engine, kinds, experts_stored(kept), is_kept=True)
    if engine:
        kept = {name: _as_engine_holds(name, weight, arranged, dtype) for name, weight in kept.items()}
        kept[first].scales.numpy()  # Most refusals show in any matrix, and so come before a byte is written.
    kv_scales = model.quantization.kv_scales if arranged.layout.declares_kv_cache else {}
    modules = {name: {name: weight} for name, weight in kept.items()}
    store(contents, arranged.layout, modules, kv_scales, kv_cache=bool(kv_scales))


def _refusal(engine: str, reason: str, advice: str = "") -> UnsupportedError:
    return UnsupportedError(
        f"{ENGINES[engine].title} cannot keep the source's codes as they are: {reason}. "
        f"{advice or 'Use --quant none for floats, or name a scheme to round them again.'}"
    )


def _with_shared_scales(
    kept: Mapping[str, QuantizedTensor], contents: Contents, engine: str
) -> dict[str, QuantizedTensor]:
    """An engine gives fused matrices one scale. Where FP8 ones differ, a scale for each row keeps their values."""
    scales = defaultdict(set)
    for name, weight in kept.items():
        scales[fused_name(name)].add(shared_scales(weight))
    if floats := [name for name in contents.tensors if name not in kept and fused_name(name) in scales]:
        raise _refusal(engine, f"{floats[0]} is in floats, and is fused with quantised matrices")
    differing = next((name for name, distinct in scales.items() if len(distinct) > 1), None)
    if differing is None:
        return dict(kept)
    rows = SCHEMES["fp8"]
    converted = {name: convert(weight, rows.weights) for name, weight in kept.items()}
    if not all(converted.values()):
        raise _refusal(engine, f"the matrices of {differing} differ in the scale that they must share")
    contents.notes.append("Fused matrices differ in their scales, so each row is given its own, as in --quant fp8.")
    return {name: replace(each, scheme=rows, input_scales=()) for name, each in converted.items() if each}


def _as_engine_holds(name: str, weight: QuantizedTensor, arranged: Arrangement, dtype: DType) -> QuantizedTensor:
    """The same values on a grid that the engine has kernels for."""
    engine, scheme = arranged.cells[0].engine, SCHEMES[scheme_name(weight)]
    if weight.order:
        raise _refusal(engine, f"{name} has its groups in activation order (desc_act)")
    if name.removesuffix(".weight").endswith(arranged.floats):
        raise _refusal(engine, f"it loads {name} only in floats")
    grid = scheme.weights
    if arranged.groups:
        size = next((size for size in arranged.groups if weight.group % size == 0), None)
        if size is None:
            raise _refusal(
                engine, f"{name} has groups of {weight.group}, and it needs a multiple of {arranged.groups[-1]}"
            )
        grid = replace(grid, columns=size)
        weight = convert(weight, replace(grid, codes=weight.grid.codes)) or weight
        weight = replace(_in_integers(name, weight, arranged, dtype), scheme=scheme)
    elif (weight.grid.codes, weight.grid.rows, weight.grid.columns) != (grid.codes, grid.rows, grid.columns):
        raise _refusal(engine, f"the codes or the blocks of {name} are not those of {scheme}")
    if not arranged.fits((weight.rows, weight.columns), grid):
        raise _refusal(engine, f"{name} is {list(weight.shape)}, which is not whole blocks")
    if isinstance(arranged.layout, CompressedTensors) and isinstance(weight.scales, QuantizedTensor):
        scale = weight.scales.scales
        if reciprocal(reciprocal(scale)).numpy(F32) != scale.numpy(F32):
            raise _refusal(engine, f"it divides by the scale of {name}, which has no exact reciprocal")
    return weight


def _in_integers(name: str, weight: QuantizedTensor, arranged: Arrangement, dtype: DType) -> QuantizedTensor:
    """Engines hold the scales of integers in the folder's dtype, and ModelOpt's layout has no zero points."""
    engine = arranged.cells[0].engine

    def held(scales: Array) -> Array:
        rounded = scales.astype(dtype)
        if not np.array_equal(rounded.astype(F32), scales.astype(F32)):
            reason = f"it would round the {name_of(scales.dtype)} scales of {name} to {name_of(dtype)}"
            advice = f"Add --dtype {name_of(scales.dtype)}." if scales.dtype in (F16, BF16) else ""
            raise _refusal(engine, reason, advice)
        return rounded

    def if_symmetric(scales: Array, zeros: Array) -> Array:
        if (zeros != UINT4_MIDDLE).any():
            raise _refusal(engine, f"it applies no zero points, and {name} is not symmetric")
        return scales

    scales: Tensor = weight.scales if weight.scales.dtype == dtype else Recoded(weight.scales, dtype, held)
    grid = replace(weight.grid, scales=dtype)
    if not (weight.zeros and isinstance(arranged.layout, ModelOpt)):
        return replace(weight, grid=grid, scales=scales)
    scales = Recoded(scales, dtype, if_symmetric, weight.zeros)
    return QuantizedTensor(replace(grid, codes=INT4, zeros=None), shifted(weight.codes, -UINT4_MIDDLE, I8), scales)
