"""What a tower's keys are stated from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ....canonical.model import DecoderModel
from ....common.errors import InputError, UnsupportedError
from ....common.fields import Fields, boolean, list_of, number
from ....runtime_formats.gguf.writer import Value
from ....runtime_formats.text import read_fields
from ....tensors.tensor import Tensor

TEXT_ALONE = "To export its language model alone, add --modalities text."
_CHANNELS = 3


@dataclass
class Sources:
    model: DecoderModel
    config: Fields
    """That of the whole model."""
    tensors: dict[str, Tensor]
    """Under llama.cpp's names. A tower brings them into llama.cpp's forms."""
    notes: list[str] = field(default_factory=list)

    @property
    def vision(self) -> Fields:
        return self.config.section("vision_config")

    @cached_property
    def processor(self) -> Fields:
        """The settings by which an image is prepared. Those of the whole processor come first, as in transformers."""
        folder = self.model.folder
        names = folder.names() if folder else ()
        if "processor_config.json" in names:
            settings = read_fields(folder / "processor_config.json").section("image_processor")
            if settings.values:
                return settings
        if "preprocessor_config.json" in names:
            return read_fields(folder / "preprocessor_config.json")
        self.notes.append("The source has no preprocessor_config.json, so images are prepared as for its family.")
        return Fields({}, "The image processor")

    def normalisation(self, mean: Sequence[float], deviation: Sequence[float]) -> dict[str, Value]:
        """The arguments are those of the family's published models."""
        stated = {"image_mean": mean, "image_std": deviation}
        stated = {key: self.processor.get(key, list_of(number), usual) for key, usual in stated.items()}
        if not self.processor.get("do_normalize", boolean, True):
            stated = {"image_mean": [0], "image_std": [1]}
        self.require(all(len(each) in (1, _CHANNELS) for each in stated.values()), "three channels of colour")
        return {f"vision.{key}": np.resize(np.array(each, np.float32), _CHANNELS) for key, each in stated.items()}

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise InputError(f"The tower has no tensor for {name}. Fetch the whole checkpoint. {TEXT_ALONE}")
        return self.tensors[name]

    def change(self, name: str, change: Callable[[Tensor], Tensor]) -> None:
        self.tensors[name] = change(self.tensor(name))

    def require(self, holds: object, what: str) -> None:
        if not holds:
            raise UnsupportedError(f"llama.cpp computes this kind of tower only with {what}. {TEXT_ALONE}")
