"""An adapter for TensorRT-LLM to serve unmerged, read as its loader reads it and laid over the source's base."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ...canonical.model import DecoderModel, Model
from ...common.errors import InputError
from ...common.fields import boolean, number
from ...runtime_formats.npy import read_npy
from ...runtime_formats.safetensors import read_safetensors
from ...runtime_formats.text import read_fields
from ...storage.location import Location
from ...tensors.dtypes import F16, F32, I32
from ...tensors.lowrank import LowRankSum
from ...tensors.tensor import Tensor
from ...tensors.updates import NotLowRankError, Updates
from ..report import Step, counted, judged
from ..rules import TargetRules

_KEY = re.compile(r".*\.(?P<layer>\d+)\.\w+\.(?:experts\.(?P<expert>\d+)\.)?(?P<module>\w+)\.lora_A\.weight")
_PLAIN = {
    "qkv_proj": (0, "attn.q attn.k attn.v"),
    "q_proj": (1, "attn.q"),
    "k_proj": (2, "attn.k"),
    "v_proj": (3, "attn.v"),
    "o_proj": (4, "attn.o"),
    "gate_proj": (5, "mlp.gate"),
    "c_fc": (5, "mlp.up"),
    "down_proj": (6, "mlp.down"),
    "c_proj": (6, "mlp.down"),
    "up_proj": (7, "mlp.up"),
    "gate": (16, "mlp.router"),
}
_OF_EXPERTS = {
    **dict.fromkeys(("w1", "gate_proj"), (13, "mlp.experts.{}.gate")),
    **dict.fromkeys(("w2", "down_proj"), (14, "mlp.experts.{}.down")),
    **dict.fromkeys(("w3", "up_proj"), (15, "mlp.experts.{}.up")),
}
"""The runtime's id of each module, and the canonical matrices that it adds to."""


class _Update(NamedTuple):
    module_id: int
    layer: int
    expert: int
    matrices: list[str]
    a: Tensor
    b: Tensor
    scale: float


def _read(folder: Location) -> list[_Update]:
    config = read_fields(folder / "adapter_config.json")
    alpha, power = config.get("lora_alpha", number), 0.5 if config.get("use_rslora", boolean, False) else 1
    tensors, updates = dict(read_safetensors(folder / "adapter_model.safetensors").tensors), []
    for match in filter(None, map(_KEY.fullmatch, list(tensors))):
        key, (layer, expert, module) = match[0], match.groups()
        known, partner = _PLAIN if expert is None else _OF_EXPERTS, key.replace("lora_A", "lora_B")
        if module in known and partner in tensors:
            a, b, (module_id, matrices) = tensors.pop(key), tensors.pop(partner), known[module]
            names = [f"layers.{layer}.{name.format(expert)}.weight" for name in matrices.split()]
            updates.append(_Update(module_id, int(layer), int(expert or 0), names, a, b, alpha / a.rows**power))
    if tensors:
        raise InputError(f"TensorRT-LLM would drop or refuse {next(iter(tensors))} in {folder}.")
    return updates


def _array_faults(folder: Location, updates: list[_Update]) -> Iterator[str]:
    modules: dict[tuple[int, ...], list[_Update]] = {}
    for update in sorted(updates, key=lambda update: update.expert):
        modules.setdefault((update.module_id, update.layer, update.a.rows), []).append(update)
    listed = [tuple(row) for row in read_npy(folder / "model.lora_config.npy", (I32,)).numpy().reshape(-1, 3).tolist()]
    weights = read_npy(folder / "model.lora_weights.npy", (updates[0].a.dtype,))
    if sorted(listed) != sorted(modules) or weights.shape[:2] != (1, len(listed)):
        yield f"The arrays in {folder} list other modules, layers or ranks than its adapter_model.safetensors."
        return
    for index, module in enumerate(listed):
        parts = [each.a.numpy(F32) for each in modules[module]]
        parts += [each.b.numpy(F32) * each.scale for each in modules[module]]
        wanted = np.concatenate([part.ravel() for part in parts])
        if not np.array_equal(weights[0][index].numpy(F32)[: len(wanted)], wanted):
            yield f"Row {index} of {folder / 'model.lora_weights.npy'} differs from adapter_model.safetensors."


def _served(source: DecoderModel, updates: list[_Update]) -> DecoderModel:
    """The source's base with the folder's updates."""
    before = Updates()
    try:
        tensors = {name: before.base(tensor) for name, tensor in source.tensors.items()}
    except NotLowRankError as error:
        raise InputError(f"The source's adapter uses {error}, which the export cannot hold.") from None
    for update in updates:
        shapes = [tensors[name].shape if name in tensors else (0, 0) for name in update.matrices]
        if (update.b.shape, update.a.columns) != ((sum(shape[0] for shape in shapes), update.a.rows), shapes[0][1]):
            raise InputError(f"{update.a.label} and its lora_B fit no matrix of the source.")
        start = 0
        for name, (rows, _) in zip(update.matrices, shapes, strict=True):
            tensors[name] = LowRankSum(tensors[name], update.b[start : start + rows], update.a, update.scale)
            start += rows
    return replace(source, tensors=tensors)


def _differs(served: Tensor, merged: Tensor) -> bool:
    """By more than the rounding of the factors explains."""
    for row, wanted in merged.blocks():
        rows = slice(row, row + len(wanted))
        slack = 16 * float(np.finfo(F32).eps) * (np.abs(wanted) + np.abs(wanted).mean())
        if isinstance(served, LowRankSum):
            step = float(ml_dtypes.finfo(served.right.dtype).eps)
            least = float(np.finfo(F16).tiny) if served.right.dtype == F16 else 0.0
            b, a = (np.abs(each.numpy(F32)) + least for each in (served.left[rows], served.right))
            slack = slack + max(2 * step, 2e-6) * served.scale * (b @ a)
        if (np.abs(served[rows].numpy(F32) - wanted) > slack).any():
            return True
    return False


def check_adapter(folder: Location, source: Model | None) -> tuple[dict[str, Step], DecoderModel | None]:
    try:
        updates = _read(folder)
        faults = list(_array_faults(folder, updates)) if updates else [f"{folder} holds no adapter."]
        served = _served(source.as_decoder(), updates) if source else None
    except InputError as error:
        return {"structure": judged("", [str(error)])}, None
    steps = {
        "structure": judged(f"{counted(len(updates), 'pair')} of factors, alike in the folder and the arrays", faults)
    }
    if source and served:
        changed = [name for name, tensor in served.tensors.items() if tensor is not source[name]]
        wrong = (name for name in changed if _differs(served[name], source[name]))
        summary = f"the updates of {len(changed):,} matrices, within the rounding of their factors"
        steps["values"] = judged(
            summary, (f"The update of {name} is not that of the source's adapter." for name in wrong)
        )
        steps["tokens"] = Step("passed", "an adapter has no tokens of its own")
    return steps, served


RULES = TargetRules(
    recognises=lambda location: {"adapter_config.json", "model.lora_weights.npy"} <= set(location.names()),
    check_adapter=check_adapter,
)
