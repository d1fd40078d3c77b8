"""From a Hugging Face checkpoint's tensors to a model."""

from __future__ import annotations

from collections.abc import Mapping

from ...canonical.config import Config
from ...canonical.model import DecoderModel
from ...families import Family
from ...tensors.tensor import Tensor
from ..common.assemble import Expected, as_one_rank, assemble


def assemble_hf(
    family: Family, config: Config, expected: Expected, tensors: Mapping[str, Tensor], where: str
) -> DecoderModel:
    """Whether the head is tied goes by what is stored as well as by the config, as it does in transformers."""
    embed, head = map(expected.slots.name_holding, ("embed.weight", "head.weight"))
    if head in tensors:
        if config.head.tied and embed not in tensors:
            tensors = {**tensors, embed: tensors[head]}
        config = config.with_head(tied=tensors[head] is tensors.get(embed))
    return assemble(config, expected, as_one_rank(tensors), where=where, layout="hf", family=family.model_type)
