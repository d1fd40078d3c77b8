"""A Hugging Face model as it is stored: all that is known of it at the depth "by name"."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..common.fields import Fields
from ..tensors.dtypes import BF16, F16, F32, F64, U8, DType
from ..tensors.reading import Readable
from ..tensors.tensor import Tensor
from .generation import Generation

if TYPE_CHECKING:
    from .config import Config
    from .tokenizer import Tokenizer

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".index.json")
_PART_CONFIGS = ("text_config", "vision_config", "audio_config", "llm_config", "language_config", "thinker_config")
_SCALES = re.compile("scale|absmax|SCB")
WIDE_FLOATS = frozenset({F16, BF16, F32, F64})


def text_section(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The part of a config that describes the language model."""
    parts = (config.get(key) for key in ("text_config", "llm_config", "language_config"))
    return next((part for part in parts if part and isinstance(part, Mapping)), config)


def original_dtype(tensor: Readable, otherwise: DType) -> DType:
    """The dtype that a tensor had in its file, before merging or folding made it fp32. Codes have none."""
    while tensor.parents and tensor.dtype in WIDE_FLOATS:
        tensor = tensor.parents[0]
    return tensor.dtype if tensor.dtype in WIDE_FLOATS else otherwise


@dataclass(frozen=True, eq=False)
class Reading:
    """The canonical model that a checkpoint was read as."""

    config: Config
    tensors: Mapping[str, Tensor]
    losses: tuple[str, ...]
    """The model's warnings about what this reading leaves out. They do not hold for the checkpoint."""
    left_out: tuple[str, ...]
    """The stored tensors that are no part of the language model, such as a vision tower's."""
    unread_keys: tuple[str, ...]
    """The keys of the config that the family does not read."""
    is_respelled: bool
    """Whether its model type or its names are outdated, so that `export hf` writes it anew from its family."""
    slots: Mapping[str, Any]
    """By the name of each stored weight, the `families.naming.Slot` that says which canonical tensors it holds."""


@dataclass(frozen=True, eq=False)
class Checkpoint:
    config: Mapping[str, Any]
    """Every key of config.json, with --set laid over them."""
    tensors: Mapping[str, Tensor]
    """By their stored names. A quantised weight is its codes, scales and zeros, each under its own name."""
    where: str
    """What messages call it."""
    reading: Reading | None = None
    """None for a model that is known by name only."""
    weight_files: tuple[str, ...] = ()
    """The files of the source's folder that `tensors` come from."""
    tokenizer: Tokenizer | None = None
    generation: Generation = field(default_factory=Generation)
    """With `tokenizer`, what the folder's own files say. A model that has others was given them by the user."""

    @property
    def fields(self) -> Fields:
        return Fields(self.config, f"The config of {self.where}")

    @property
    def is_wrapper(self) -> bool:
        """Whether a language model is only one part of it, beside vision or audio."""
        return any(self.config.get(key) for key in _PART_CONFIGS)

    @cached_property
    def dtype(self) -> DType:
        """That of most plain weights. Codes and scales say nothing of the dtype that the model computes in."""
        sizes: Counter[DType] = Counter({F32: 0})
        for name, tensor in self.tensors.items():
            dtype = original_dtype(tensor, otherwise=U8)
            if dtype in WIDE_FLOATS and (name.endswith(".weight") or not _SCALES.search(name.rpartition(".")[2])):
                sizes[dtype] += tensor.size
        return sizes.most_common(1)[0][0]
