"""Formats that weightcast recognises only to say what they are, and how to get a checkpoint that it reads."""

from __future__ import annotations

import re

from ...common.errors import InputError, UnsupportedError
from ...runtime_formats.torch.reader import is_torch_file, read_state_dict
from ...storage.location import Location

_BY_NAME = {
    r"latest_checkpointed_iteration\.txt|mp_rank_\d+(_\d+)?|common\.pt|model_optim_rng\.pt": (
        "a Megatron checkpoint",
        "Convert it to Hugging Face with Megatron's own tools first.",
    ),
    r"\.metadata|.*\.distcp": (
        "a torch distributed checkpoint (DCP)",
        "Run `python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER pytorch_model.bin`, "
        "and put the model's config.json beside the result.",
    ),
    r".*zero_pp_rank_\d+.*\.pt|zero_to_fp32\.py": (
        "a DeepSpeed ZeRO checkpoint",
        "Gather it with the zero_to_fp32.py that DeepSpeed saved, and put the model's config.json beside the result.",
    ),
}


def refuse_foreign(source: Location) -> None:
    """For a source that no reader takes: raise if more can be said about it than that."""
    if found := _recognise(source):
        raise UnsupportedError(f"{source} is {found[0]}, which weightcast does not read. {found[1]}")
    if source.is_file() and is_torch_file(source.open().read(0, 32)):
        read_state_dict(source)  # This names TorchScript, pickled modules and damage.
        raise InputError(f"{source} holds weights, but nothing says of which model. Put its config.json beside it.")


def _recognise(source: Location) -> tuple[str, str] | None:
    names = [source.name] if source.is_file() else source.names()
    found = (kind for pattern, kind in _BY_NAME.items() if any(re.fullmatch(pattern, name) for name in names))
    return next(found, None)
