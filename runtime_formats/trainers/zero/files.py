"""The files of one DeepSpeed step, and the kinds of run that cannot be read."""

from __future__ import annotations

import re
from typing import Any

from ....common.errors import InputError, UnsupportedError
from ....storage.location import Location
from ...file_sets import matching, ranks, reading, require_files
from ...torch.reader import read_torch

WHOLE_MODEL = "mp_rank_00_model_states.pt"
"""Of stages 0 to 2. In stage 3 each rank has a model file."""
_MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_OPTIMIZER = re.compile(r"(bf16_)?zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")
_CONVERT = "Gather it with the code that trained it, and save the whole model."
_REFUSED = {
    r"layer_\d+-.*model_states\.pt": "pipeline parallelism",
    r".*expert_\d+_.*\.pt|expp_rank_.*\.pt": "DeepSpeed's expert parallelism",
    r".*mp_rank_(?!00_)\d+_\w+_states\.pt": "model parallelism",
}


class Files:
    """Making this checks that the step is whole."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        for pattern, kind in _REFUSED.items():
            if found := matching(folder, re.compile(pattern)):
                raise _unsupported(folder, f"{kind} ({found[0].string})")
        self.is_partitioned = WHOLE_MODEL not in folder.names() and _MODEL.format(0) in folder.names()
        """Whether the stage is 3."""
        self.first_model = self._first_model()
        self.state: dict[str, Any] = read_torch(self.first_model)
        with reading(self.first_model):
            _refuse_parallelism(self.state, folder)
            self.ranks = ranks(self.state.get("dp_world_size", 1), folder)
        self.optimizers = self._optimizers()

    def models(self) -> list[Location]:
        return require_files(self.folder, map(_MODEL.format, self.ranks))

    def _first_model(self) -> Location:
        if self.is_partitioned or WHOLE_MODEL in self.folder.names():
            return self.folder / (_MODEL.format(0) if self.is_partitioned else WHOLE_MODEL)
        raise InputError(
            f"{self.folder} lacks rank 0's model file, {_MODEL.format(0)} or {WHOLE_MODEL}. "
            "Copy it from the machine that wrote it; or, if the save did not finish, use an earlier step."
        )

    def _optimizers(self) -> list[Location]:
        """Below stage 3 there need be none, as the model file is whole."""
        found = matching(self.folder, _OPTIMIZER)
        if not found and not self.is_partitioned:
            return []
        if extra := [match.string for match in found if int(match[2]) not in self.ranks or match[1] != found[0][1]]:
            raise InputError(
                f"{self.folder} has the files of two saves: {self.first_model.name} is of {len(self.ranks)} ranks, "
                f"among which {extra[0]} has no place. Keep only one's."
            )
        prefix = (found[0][1] or "") if found else ""
        names = (f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in self.ranks)
        return require_files(self.folder, names)


def _refuse_parallelism(state: dict[str, Any], folder: Location) -> None:
    if (size := state.get("mp_world_size", 1)) > 1:
        raise _unsupported(folder, f"model parallelism (mp_world_size is {size})")
    if state.get("ds_autoep_layers") or state.get("autoep_layers"):
        raise _unsupported(folder, "AutoEP")


def _unsupported(folder: Location, kind: str) -> UnsupportedError:
    return UnsupportedError(
        f"{folder} is a DeepSpeed checkpoint with {kind}, which weightcast does not read. {_CONVERT}"
    )
