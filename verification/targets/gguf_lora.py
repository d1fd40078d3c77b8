"""An adapter for llama.cpp to apply unmerged, read by its rules and laid over the source's base."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import ml_dtypes
import numpy as np

from ...canonical.model import DecoderModel, Model
from ...canonical.rewrite import untie
from ...common.errors import InputError
from ...readers.lora.gguf import read_factors, updated_matrices
from ...runtime_formats.gguf.reader import read_gguf
from ...storage.location import Location
from ...tensors.dtypes import F32
from ...tensors.tensor import Tensor
from ...tensors.updates import NotLowRankError, Updates
from ..report import Step, counted, judged
from ..rules import TargetRules


def _is_adapter(location: Location) -> bool:
    with suppress(InputError):
        is_gguf = location.is_file() and location.name.endswith(".gguf")
        return is_gguf and str(read_gguf(location).keys.get("general.type")) == "adapter"
    return False


def _differs(served: Tensor, merged: Tensor, base: Tensor, step: float) -> bool:
    """By more than the rounding of the factors explains. `step` is that of their type."""
    for row, wanted in merged.blocks():
        rows = slice(row, row + len(wanted))
        update = np.linalg.norm(wanted - base[rows].numpy(F32))
        slack = 4 * step * update + 16 * float(np.finfo(F32).eps) * np.linalg.norm(wanted)
        if np.linalg.norm(served[rows].numpy(F32) - wanted) > slack:
            return True
    return False


def check_adapter(file: Location, source: Model | None) -> tuple[dict[str, Step], DecoderModel | None]:
    updates = Updates()
    try:
        keys, pairs = read_factors(file)
        steps = {"structure": judged(f"{counted(len(pairs), 'pair')} of factors by the rules of llama.cpp", [])}
        if source is None:
            return steps, None
        merged = untie(source.as_whole())
        base = replace(merged, tensors={name: updates.base(tensor) for name, tensor in merged.tensors.items()})
        served = replace(base, tensors={**base.tensors, **updated_matrices(keys, pairs, base)})
    except InputError as error:
        return {"structure": judged("", [str(error)])}, None
    except NotLowRankError as error:
        return {"structure": judged("", [f"The source's adapter uses {error}, which the export cannot hold."])}, None
    step = max(float(ml_dtypes.finfo(a.dtype).eps) for a, _ in pairs.values())
    changed = [name for name, tensor in served.tensors.items() if tensor is not merged[name]]
    wrong = (name for name in changed if _differs(served[name], merged[name], base[name], step))
    steps["values"] = judged(
        f"the updates of {len(changed):,} matrices, within the rounding of their factors",
        (f"The update of {name} is not that of the source's adapter." for name in wrong),
    )
    steps["tokens"] = Step("passed", "an adapter has no tokens of its own")
    return steps, served


RULES = TargetRules(recognises=_is_adapter, check_adapter=check_adapter)
