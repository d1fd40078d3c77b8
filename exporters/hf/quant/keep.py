"""`--quant keep` for a model that cannot simply be copied: it has an adapter merged, or another layout."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from ....canonical.checkpoint import Checkpoint
from ....canonical.model import Model
from ....common.coded import Coded
from ....common.errors import UnsupportedError, listing
from ....runtime_formats.quantized import DECLARING_KEYS
from ....runtime_formats.quantized.declaration import SIDE_FILES
from ....runtime_formats.quantized.module import Module
from ....runtime_formats.quantized.module_names import HOLDER, cut_holder, without_holder
from ....runtime_formats.text import json_bytes, read_json
from ....tensors.dtypes import F32
from ....tensors.measured import peak_of
from ....tensors.quantized_views import is_view_of_quantized
from ....tensors.tensor import Tensor
from ..contents import Contents
from . import layouts
from .choice import INSTEAD, decoded, kept_parts, quantized_checkpoint, schemes_of
from .exclusions import exclusions
from .linears import fused_name
from .rounding import replace_weights
from .trtllm_loading import serving_notes


def keep(contents: Contents, model: Model, is_as_stored: bool) -> None:
    """Bring the source's quantisation back into `contents`, unless that is the source as it is stored."""
    base = quantized_checkpoint(model)
    if base is None:
        _from_parts(contents, model)
    elif not is_as_stored or base is not model.checkpoint:
        _in_form_of(base, contents, model)
    contents.notes += serving_notes(contents, schemes_of(model))


def _in_form_of(base: Checkpoint, contents: Contents, model: Model) -> None:
    """Copy the modules that are unchanged, and round the others into the form that they had."""
    found = decoded(model, base)
    is_text_alone = base.is_wrapper and "text_config" not in contents.config
    left_out = set(base.reading.left_out) if base.reading and is_text_alone else set()

    def renamed(text: str) -> str:
        return cut_holder(text, HOLDER) if is_text_alone else text

    stored = {name: tensor for name, tensor in base.tensors.items() if name not in found.plain and name not in left_out}
    modules = {name: module for name, module in found.modules.items() if renamed(name) in contents.tensors}
    stems = {name.removesuffix(".weight") for name in left_out} | {name.rpartition(".")[0] for name in left_out}
    if lost := [name for name in found.modules if name not in modules and name.removesuffix(".weight") not in stems]:
        raise UnsupportedError(f"The changed model is written under other names than {listing(lost, 2)}. {INSTEAD}")
    weights = {
        name: _as_stored(contents.tensors[renamed(name)], contents, renamed(name), modules[name]) for name in modules
    }
    changed = _sharing_a_scale(modules, lambda name: not is_view_of_quantized(weights[name]))
    for names in changed:
        peak = peak_of([weights[name] for name in names])
        for name in names:
            stored |= modules[name].store(weights[name], peak)
    replace_weights(contents, {renamed(name): {} for name in modules})
    contents.tensors |= {renamed(name): tensor for name, tensor in stored.items()}
    _declare_as(base, contents, model, is_text_alone)
    if changed:
        calibrated = " Its activation scales were calibrated without the adapter." if found.run_time_scales else ""
        contents.warnings.append(
            Coded(
                "requantised",
                f"The adapter is merged into dequantised weights, and {sum(map(len, changed))} matrices are rounded "
                f"again to the base's scheme, which blurs a small change.{calibrated} --quant none keeps all of it.",
            )
        )


def _as_stored(weight: Tensor, contents: Contents, name: str, module: Module) -> Tensor:
    slot = (contents.slots or {}).get(name)
    weight = weight.T if module.is_out_by_in and slot and slot.is_transposed else weight
    if weight.shape != module.weight.shape:
        raise UnsupportedError(f"The adapter resizes {name}, which is quantised. {INSTEAD}")
    return weight


def _sharing_a_scale(modules: Mapping[str, Module], is_changed: Callable[[str], bool]) -> list[list[str]]:
    """The modules to round again, in sets. Fused matrices that had one scale must still have one."""
    touched = {fused_name(name) for name in modules if is_changed(name)}
    sets = defaultdict(list)
    for name, module in modules.items():
        if fused_name(name) in touched:
            scale = module.matrix_scale
            sets[(fused_name(name), scale.numpy(F32).item()) if scale else name].append(name)
    return [names for names in sets.values() if any(map(is_changed, names))]


def _declare_as(base: Checkpoint, contents: Contents, model: Model, is_text_alone: bool) -> None:
    def renamed(declaration: Any) -> Any:
        return without_holder(declaration, HOLDER, contents.tensors) if is_text_alone else declaration

    inner = base.config.get("text_config") or {}
    for section, target in (
        (inner, contents.config.get("text_config", contents.config)),
        (base.config, contents.config),
    ):
        target |= {key: renamed(section[key]) for key in DECLARING_KEYS if key in section}
    for name in SIDE_FILES:
        if model.folder and (model.folder / name).is_file():
            contents.files[name] = json_bytes(renamed(read_json(model.folder / name)))


def _from_parts(contents: Contents, model: Model) -> None:
    """A source in another layout gets that of the tool which is usual for its scheme."""
    kept = kept_parts(contents.tensors, contents.slots)
    floats = {name: tensor for name, tensor in contents.tensors.items() if name not in kept}
    replace_weights(contents, {name: layouts.stored(name, parts) for name, parts in kept.items()})
    example = next(iter(kept.values()))
    kv_scales = model.quantization.kv_scales if example.scheme in layouts.KV_CACHE_SCHEMES else {}
    contents.tensors |= layouts.kv_cache_tensors(example.scheme, contents.slots or {}, kv_scales)
    layouts.declare(contents, example, exclusions(floats, kept, contents.config), bool(kv_scales))
