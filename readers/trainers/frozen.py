"""Weights that a run did not save because it did not train them. They come from the model that --config names."""

from __future__ import annotations

from collections.abc import Mapping

from ...common.coded import Coded
from ...common.errors import InputError, listing
from ...families.naming import Slot
from ...storage.location import Location
from ...tensors.tensor import Tensor
from ..hf import READER as HF
from ..hf.weights import ENTRIES

ADVICE = "Give --config the folder or the hub id of the model that the run began with, and not only its config."


def has_weights(folder: Location | None) -> bool:
    return folder is not None and any(name in ENTRIES for name in folder.names())


def for_slots(missing: Mapping[str, Slot], base: Location) -> dict[str, Tensor]:
    """In the form that the run has them, which need not be the base's: in memory, experts are stacked."""
    model = HF.read(base, {})
    model.require_modelled()
    tensors = {**model.tensors, "head.weight": model.head}
    return {
        name: slot.write(tensors)
        for name, slot in missing.items()
        if all(spec.name in tensors and tensors[spec.name].shape == spec.shape for spec in slot.specs)
    }


def stored_in(base: Location) -> Mapping[str, Tensor]:
    checkpoint = HF.read(base, {}).checkpoint
    assert checkpoint
    return checkpoint.tensors


def by_name(saved: Mapping[str, Tensor], base: Location, where: str, surely_partial: bool) -> dict[str, Tensor]:
    """For a model that no family describes, only the base's own names show what is missing."""
    whole = stored_in(base)
    strangers = [name for name in saved if name not in whole and name != "lm_head.weight"]
    if strangers and surely_partial:
        raise InputError(
            f"{where} was saved without its frozen weights, and {base} has other names than its "
            f"{listing(strangers, 3)}. Save the run with its frozen weights."
        )
    return {} if strangers else {name: each for name, each in whole.items() if name not in saved}


def note(taken: Mapping[str, Tensor], base: object) -> str:
    return Coded(
        "frozen-from-base",
        f"The run saved no values for {len(taken)} tensors, so they are taken as frozen and come from {base}: "
        f"{listing(taken, 3)}.",
    )
