"""An adapter's factors, sorted into the modules of a TensorRT-LLM class, all at one rank and with a scale of 1."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...canonical.model import DecoderModel
from ...canonical.parts.tensor_spec import TensorSpec
from ...common.errors import InputError, UnsupportedError, listing
from ...tensors.compose import concat, pad
from ...tensors.dtypes import DType
from ...tensors.tensor import Tensor
from ...tensors.updates import Factors, NotLowRankError, Updates
from ..trtllm.architecture import Architecture
from .modules import GROUPS, Group, Module

MERGE = "Merge the adapter instead, with `weightcast export trtllm` and the same --lora."


class Entry(NamedTuple):
    layer: int
    module: Module
    factors: Sequence[Factors]
    """One pair, or one for each expert."""


def entries_of(model: DecoderModel, architecture: Architecture, dtype: DType) -> list[Entry]:
    updates, groups = Updates(), GROUPS.get(architecture.name)
    if not any(map(updates.changes, model.tensors.values())):
        raise InputError("trtllm-lora writes an adapter, and none is given. Add --lora ADAPTER.")
    if groups is None:
        raise UnsupportedError(f"TensorRT-LLM's {architecture.name} takes no LoRA. {MERGE}")
    matrices = _matrices(model, architecture, updates)
    found = [
        entry for layer, specs in matrices.items() for group in groups for entry in _group(layer, group, specs, updates)
    ]
    rank = max(pair.a.rows for entry in found for pair in entry.factors)
    return [entry._replace(factors=[_at_rank(pair, rank, dtype) for pair in entry.factors]) for entry in found]


def _matrices(model: DecoderModel, architecture: Architecture, updates: Updates) -> dict[int, dict[str, list[Tensor]]]:
    """By layer and canonical module, for each expert. Any other change is refused: the loader would drop it."""
    served = {name for group in GROUPS[architecture.name] for module in group for name in module.matrices}
    in_checkpoint = architecture.adapt(model).tensors
    layers: dict[int, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    unserved: list[TensorSpec] = []
    for spec in model.config.tensors():
        tensor = model[spec.name]
        if (
            spec.layer is not None
            and spec.kind == "weight"
            and spec.module in served
            and in_checkpoint.get(spec.name) is tensor
        ):
            layers[spec.layer][spec.module].append(tensor)
        elif updates.changes(tensor):
            unserved.append(spec)
    if unserved:
        names = listing(dict.fromkeys(f"{spec.module}.{spec.kind}" for spec in unserved))
        raise UnsupportedError(
            f"The adapter changes {names}, where TensorRT-LLM's {architecture.name} takes no LoRA. {MERGE}"
        )
    return layers


def _group(layer: int, group: Group, matrices: Mapping[str, list[Tensor]], updates: Updates) -> Iterator[Entry]:
    joined = {
        module: [concat(parts) for parts in zip(*(matrices[name] for name in module.matrices), strict=True)]
        for module in group
    }
    found = {module: [_factors(matrix, updates) for matrix in each] for module, each in joined.items()}
    if any(pair for pairs in found.values() for pair in pairs):
        for module, pairs in found.items():
            yield Entry(
                layer,
                module,
                [pair or Factors.zero(matrix) for pair, matrix in zip(pairs, joined[module], strict=True)],
            )


def _factors(matrix: Tensor, updates: Updates) -> Factors | None:
    try:
        return updates.factors(matrix)
    except NotLowRankError as error:
        raise UnsupportedError(
            f"The adapter uses {error} ({matrix.label}), and weightcast serves only plain LoRA unmerged. {MERGE}"
        ) from None


def _at_rank(pair: Factors, rank: int, dtype: DType) -> Factors:
    """The loader divides one alpha by each module's own rank, so only one rank gives every module the same scale."""
    return Factors(pad(pair.b, rank, axis=1).astype(dtype), pad(pair.a, rank).astype(dtype))
