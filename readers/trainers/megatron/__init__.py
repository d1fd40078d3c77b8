"""Megatron-Core's checkpoints, as Megatron-LM, NeMo 2, Megatron Bridge and verl save them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ....runtime_formats.torch.reader import read_torch
from ....runtime_formats.trainers.dcp import Checkpoint
from ....storage.location import Location
from ....tensors.tensor import Tensor
from ...common.assemble import as_one_rank
from ..folders import Container, homes
from ..saved import Saved
from .names import DIALECT, unstacked
from .ranks import RankFolders
from .settings import arguments, from_arguments, from_yaml

__all__ = ["DIALECT", "RankFolders", "from_dcp", "from_rank_folders"]


def from_dcp(tensors: Mapping[str, Tensor], checkpoint: Checkpoint, container: Container) -> Saved:
    args = arguments(_common_state(checkpoint, container.place), container.place)
    settings = from_arguments(args) if args else from_yaml(homes(container))
    return Saved("megatron", as_one_rank(unstacked(tensors)), settings.dtype if settings else None, settings)


def from_rank_folders(container: Container) -> Saved:
    folders = RankFolders(container.place)
    settings = from_arguments(folders.args)
    return Saved("megatron", folders.slices(), settings.dtype, settings)


def _common_state(checkpoint: Checkpoint, folder: Location) -> Any:
    """Newer releases keep it inside the checkpoint, as the only item of a list."""
    if "common.pt" in folder.names():
        return read_torch(folder / "common.pt")
    state = checkpoint.object_named("common_state/shard_0_1")
    return state[0] if isinstance(state, list) and state else state
