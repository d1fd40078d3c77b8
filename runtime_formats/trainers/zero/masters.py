"""The fp32 master weights, which lie end to end in flat tensors that the ranks share out."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ....common.arithmetic import ceil_div
from ....common.errors import InputError
from ....storage.location import Location
from ....tensors.compose import concat
from ....tensors.tensor import Tensor
from ..boxes import NOT_ONE_SAVE, EqualShares, Shape, as_shape

Groups = Sequence[Mapping[str, Shape]]
"""`param_shapes`: the parameters of each of the optimiser's groups, in its order."""


def of_stage_2(groups: Groups, states: Sequence[Mapping[str, Any]], folder: Location) -> dict[str, Tensor]:
    """Stages 1 and 2 cut each group's flat tensor into consecutive parts."""
    tensors: dict[str, Tensor] = {}
    paddings = states[0].get("param_alignment_paddings") or [[0] * len(group) for group in groups]
    for index, (group, spare) in enumerate(zip(groups, paddings, strict=True)):
        flat, start = concat([state["single_partition_of_fp32_groups"][index] for state in states]), 0
        places = {}
        for (name, shape), padding in zip(group.items(), spare, strict=True):
            places[name] = slice(start, start + math.prod(as_shape(shape)))
            start = places[name].stop + padding
        needed = max((place.stop for place in places.values()), default=0)
        if not needed <= flat.size <= start + 2 * len(states):  # Older releases leave that much at the end.
            raise _wrong_count(folder, flat.size, start)
        tensors |= {name: _labelled(flat[place].reshape(*group[name]), name, folder) for name, place in places.items()}
    return tensors


def of_stage_3(groups: Groups, states: Sequence[Mapping[str, Any]], folder: Location) -> dict[str, Tensor]:
    """Every rank has an equal share of each parameter, at the same place in its own flat tensor."""
    flats = [concat(state["fp32_flat_groups"]) for state in states]
    tensors, start = {}, 0
    for name, shape in (parameter for group in groups for parameter in group.items()):
        tensors[name] = from_shares(name, as_shape(shape), flats, start, folder)
        start += ceil_div(tensors[name].size, len(flats))
    for flat in flats:
        if flat.size != start:
            raise _wrong_count(folder, flat.size, start)
    return tensors


def from_shares(name: str, shape: Shape, flats: Sequence[Tensor], start: int, folder: Location) -> Tensor:
    """The parameter whose values each rank has from `start` on. The cuts fall inside rows, and the end is padding."""
    size = math.prod(shape)
    share = ceil_div(size, len(flats))
    if any(flat.size < start + share for flat in flats):
        raise _wrong_count(folder, min(flat.size for flat in flats), start + share)
    whole = EqualShares(size, len(flats), flats[0], partial(_share, flats, slice(start, start + share)))
    return _labelled(whole, name, folder).reshape(*shape)


def _share(flats: Sequence[Tensor], place: slice, rank: int) -> Tensor:
    return flats[rank][place]


def _labelled(tensor: Tensor, name: str, folder: Location) -> Tensor:
    tensor.label = f"Tensor {name} in {folder}"
    return tensor


def _wrong_count(folder: Location, found: int, needed: int) -> InputError:
    return InputError(f"{folder} has {found:,} values where its parameters' shapes need {needed:,}. {NOT_ONE_SAVE}")
