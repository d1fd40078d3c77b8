"""DeepSpeed's checkpoints, of ZeRO stages 0 to 3. Adam's moments lie in the same files, and are never read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ....storage.location import Location
from ....tensors.dtypes import FLOATS, DType
from ....tensors.tensor import Tensor
from ...file_sets import reading, refuse_repeated_rank, require_one_step
from ...torch.reader import read_torch
from ..boxes import as_shape
from . import masters
from .files import Files

__all__ = ["Files", "ZeroWeights", "read_zero"]


class ZeroWeights(NamedTuple):
    tensors: dict[str, Tensor]
    """The master weights where there are any. A tied head is the very tensor of its embedding."""
    dtype: DType
    """That of training."""
    has_frozen: bool | None
    """False after `exclude_frozen_parameters`. Below stage 3, that is not always seen."""


def read_zero(folder: Location) -> ZeroWeights:
    files = Files(folder)
    state = files.state
    with reading(folder):
        module = {name: value for name, value in state["module"].items() if isinstance(value, Tensor)}
        if files.is_partitioned:  # `module` has only empty stand-ins for the parameters.
            tensors = {name: module[name] for name in state["buffer_names"] if name in module} | _frozen(files)
        else:
            tensors = dict(module)
        tensors |= _masters(files)
        aliases = state.get("shared_params") or {}
        tensors |= {alias: tensors[name] for alias, name in aliases.items() if name in tensors}
        trained = [module[name].dtype for name in module if name not in state["buffer_names"]]
        dtype = max(sorted(set(trained) & set(FLOATS), key=str), key=trained.count)
        is_listed = state.get("frozen_param_shapes") is not None
        return ZeroWeights(tensors, dtype, is_listed if is_listed or files.is_partitioned else None)


def _masters(files: Files) -> dict[str, Tensor]:
    states = [read_torch(file)["optimizer_state_dict"] for file in files.optimizers]
    if not states or "zero_stage" not in states[0]:  # Without ZeRO's own optimiser, `module` is all that counts.
        return {}
    require_one_step(zip(files.optimizers, map(_step, states), strict=True))
    read = masters.of_stage_3 if files.is_partitioned else masters.of_stage_2
    tensors = read(files.state["param_shapes"], states, files.folder)
    key = "fp32_flat_groups" if files.is_partitioned else "single_partition_of_fp32_groups"
    refuse_repeated_rank({str(file): state[key] for file, state in zip(files.optimizers, states, strict=True)})
    return tensors


def _frozen(files: Files) -> dict[str, Tensor]:
    """Each rank's model file has its share of them, in the training dtype."""
    if not (shapes := files.state.get("frozen_param_shapes")):
        return {}
    models = files.models()
    states = [read_torch(file) for file in models]
    require_one_step(zip(models, (state.get("global_steps") for state in states), strict=True))
    fragments = [state["frozen_param_fragments"] for state in states]
    refuse_repeated_rank({str(file): own.values() for file, own in zip(models, fragments, strict=True)})
    return {
        name: masters.from_shares(name, as_shape(shape), [own[name] for own in fragments], 0, files.folder)
        for name, shape in shapes.items()
    }


def _step(state: Mapping[str, Any]) -> int | None:
    """The optimiser's counter is all that tells one step's file from another's. It is a number or a scalar."""
    inner = state.get("optimizer_state_dict") or state.get("base_optimizer_state")
    holders = [*inner.get("state", {}).values(), *inner.get("param_groups", ())] if isinstance(inner, dict) else []
    step = next((holder["step"] for holder in holders if "step" in holder), None)
    return int(step.numpy().item()) if isinstance(step, Tensor) else step
