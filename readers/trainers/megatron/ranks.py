"""Megatron's legacy form: a torch file for each rank of tensor, pipeline and expert parallelism."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

from ....common.errors import InputError, UnsupportedError
from ....common.fields import count
from ....runtime_formats.file_sets import (
    matching,
    ranks,
    reading,
    refuse_repeated_rank,
    require_files,
    require_one_step,
)
from ....runtime_formats.torch.reader import read_torch, state_dict
from ....storage.location import Location
from ....tensors.compose import concat
from ....tensors.tensor import Tensor
from ...common.tensor_parallel import slices_by_name
from ..folders import FORMS
from .names import EMBEDDING, EXPERT, HEAD, LAYER, respelled
from .settings import arguments

_FILE = "model_optim_rng.pt"
_CONVERT = "Load it with Megatron, and save it with --ckpt-format torch_dist."


class RankFolders:
    """Making this checks that the step is whole. Only `args` tell a pipeline stage's suffix from an expert rank's."""

    def __init__(self, folder: Location) -> None:
        first = folder / matching(folder, FORMS["megatron-ranks"])[0].string / _FILE
        state = read_torch(first)
        if (args := arguments(state, first)) is None:
            raise InputError(f"{first} has no args, so nothing says how the ranks divide the model. {_CONVERT}")
        with reading(first):
            if state.get("checkpoint_version", 0) < 2:
                raise UnsupportedError(f"{first} has a checkpoint_version below 2, with another qkv order. {_CONVERT}")
        self.folder, self.args = folder, args
        self.tp, self.pp, self.ep = (
            args.get(f"{kind}_model_parallel_size", count, 1) for kind in ("tensor", "pipeline", "expert")
        )
        if args.raw("num_experts") and args.get("expert_tensor_parallel_size", count, self.tp) != self.tp:
            raise UnsupportedError(f"{first} cuts its experts by another tensor parallelism than the rest. {_CONVERT}")
        ranks(self.tp * self.pp * self.ep, folder)
        places = list(itertools.product(range(self.tp), range(self.pp), range(self.ep)))
        folders = require_files(folder, (self._name(*place) for place in places))
        self.files = {place: require_files(each, [_FILE])[0] for place, each in zip(places, folders, strict=True)}

    def _name(self, tp: int, pp: int, ep: int) -> str:
        return f"mp_rank_{tp:02}" + (f"_{pp:03}" if self.pp > 1 else "") + (f"_{ep:03}" if self.ep > 1 else "")

    def slices(self) -> dict[str, list[Tensor]]:
        """Each tensor's slices, with layers and experts numbered as in the whole model."""
        states = {place: read_torch(file) for place, file in self.files.items()}
        whole: dict[str, list[Tensor]] = {}
        with reading(self.folder):
            require_one_step((self.files[place], state.get("iteration")) for place, state in states.items())
            chunks = [key for key in states[0, 0, 0] if re.fullmatch(r"model\d*", key)]
            self._refuse_repeats(states, chunks[0])
            # Virtual stages take turns: the first chunk of each rank, then the second of each.
            for chunk, pp in itertools.product(sorted(chunks, key=lambda key: (len(key), key)), range(self.pp)):
                layers_before = _count(LAYER, whole)
                for ep in range(self.ep):
                    stage = self._stage(states, chunk, pp, ep)
                    whole |= _renumbered(stage, layers_before, ep)
        # The tables are joined here, since their padding lies at the end of the whole.
        return whole | {name: [concat(whole[name])] for name in (EMBEDDING, HEAD) if name in whole}

    def _refuse_repeats(self, states: dict[tuple[int, int, int], Any], chunk: str) -> None:
        """Ranks whose `args` tell them apart may hold the same values, as the experts of an upcycled model do."""
        stated = (arguments(state, self.folder) for state in states.values())
        if len({args.raw("rank") for args in stated if args}) == len(states):
            return
        ranks_read = {}
        for (tp, pp, ep), state in states.items():
            file = str(self.files[tp, pp, ep])
            tensors = state_dict(state[chunk], file)
            if ep == 0 or any(".experts." in name for name in tensors):  # Expert ranks repeat all else.
                ranks_read[file] = tensors.values()
        refuse_repeated_rank(ranks_read)

    def _stage(self, states: dict[tuple[int, int, int], Any], chunk: str, pp: int, ep: int) -> dict[str, list[Tensor]]:
        by_file = {str(self.files[tp, pp, ep]): states[tp, pp, ep][chunk] for tp in range(self.tp)}
        slices = slices_by_name({file: state_dict(tensors, file) for file, tensors in by_file.items()})
        return {respelled(name): each for name, each in slices.items() if not name.endswith("_extra_state")}


def _renumbered(stage: dict[str, list[Tensor]], layers_before: int, ep: int) -> Iterator[tuple[str, list[Tensor]]]:
    """Each rank numbers its layers and its experts from 0. Expert ranks repeat all that is no expert."""
    experts_before = ep * _count(EXPERT, stage)
    for name, slices in stage.items():
        if ep == 0 or EXPERT.search(name):
            name = LAYER.sub(functools.partial(_moved, layers_before), name)
            yield EXPERT.sub(functools.partial(_moved, experts_before), name), slices


def _moved(by: int, match: re.Match[str]) -> str:
    return match[0].replace(match[1], str(int(match[1]) + by))


def _count(numbered: re.Pattern[str], names: dict[str, list[Tensor]]) -> int:
    return max((int(match[1]) + 1 for match in map(numbered.search, names) if match), default=0)
