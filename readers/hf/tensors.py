"""From a Hugging Face checkpoint's tensors to a model."""

from __future__ import annotations

from collections.abc import Mapping

from ...canonical.config import Config
from ...canonical.model import Model
from ...families import Family
from ...tensors.tensor import Tensor
from ..common.assemble import as_one_rank, assemble, best_naming, name_holding


def assemble_hf(family: Family, config: Config, tensors: Mapping[str, Tensor], where: str) -> Model:
    """Whether the head is tied goes by what is stored as well as by the config, as it does in transformers."""
    expected = best_naming(family.namings, config, tensors)
    embed, head = name_holding(expected.slots, "embed.weight"), name_holding(expected.slots, "head.weight")
    stored = dict(tensors)
    if head in stored:
        if config.head.tied:
            stored.setdefault(embed, stored[head])
        config = config.with_head(tied=stored[head] is stored.get(embed))
    return assemble(config, expected, as_one_rank(stored), where=where, layout="hf", family=family.model_type)
