"""What weightcast recognises only to say what it is, and how to get a checkpoint that it reads."""

from __future__ import annotations

from ...common.errors import InputError
from ...runtime_formats.torch.reader import is_torch_file, read_state_dict
from ...storage.location import Location

_PARTS = {"model_optim_rng.pt": "Megatron", "common.pt": "Megatron", "zero_to_fp32.py": "DeepSpeed"}
"""Files that a trainer saves, but that mark no whole checkpoint."""


def refuse_foreign(source: Location) -> None:
    """For a source that no reader takes: raise if more can be said about it than that."""
    names = [source.name] if source.is_file() else source.names()
    if trainer := next((_PARTS[name] for name in names if name in _PARTS), None):
        raise InputError(f"{source} is only a part of a {trainer} checkpoint. Give the folder of the whole step.")
    if source.is_file() and is_torch_file(source.open().read(0, 32)):
        read_state_dict(source)  # This names TorchScript, pickled modules and damage.
        raise InputError(
            f"{source} holds weights, but nothing says of which model. Add --config, or put its config.json beside it."
        )
