"""Weights that a run did not save because it did not train them. They come from the model that --config names."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property

from ...canonical.checkpoint import Checkpoint
from ...canonical.model import Model
from ...common.coded import Coded
from ...common.errors import UnsupportedError, listing
from ...families.naming import Slot
from ...runtime_formats.quantized import decode, is_quantized
from ...storage.location import Location
from ...tensors.tensor import Tensor
from ..hf import READER as HF
from ..hf.weights import ENTRIES

ADVICE = "Give --config the folder or the hub id of the model that the run began with, and not only its config."


def base_in(folder: Location | None) -> Base | None:
    return Base(folder) if folder and any(name in ENTRIES for name in folder.names()) else None


class Base:
    """The model that --config names. Its files are opened only if the run needs them."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder

    @cached_property
    def model(self) -> Model:
        return HF.read(self.folder, {})

    @property
    def checkpoint(self) -> Checkpoint:
        assert self.model.checkpoint
        return self.model.checkpoint

    def for_slots(self, missing: Mapping[str, Slot]) -> dict[str, Tensor]:
        """In the form that the run has them, which need not be the base's: in memory, experts are stacked."""
        tensors = {**self.model.tensors, "head.weight": self.model.as_decoder().head}
        return {
            name: slot.write(tensors)
            for name, slot in missing.items()
            if all(spec.name in tensors and tensors[spec.name].shape == spec.shape for spec in slot.specs)
        }

    def floats(self) -> Mapping[str, Tensor] | None:
        """Its stored tensors, dequantised. None if they cannot be."""
        stored = self.checkpoint
        if not is_quantized(stored.tensors):
            return stored.tensors
        with suppress(UnsupportedError):
            return decode(stored.tensors, stored.fields, self.folder, stored.where).floats
        return None

    def note(self, taken: Mapping[str, Tensor]) -> str:
        return Coded(
            "frozen-from-base",
            f"The run saved no values for {len(taken)} tensors, so they are taken as frozen and come from "
            f"{self.folder}: {listing(taken, 3)}.",
        )
