"""`inspect`: what a checkpoint is, and each target's verdict on it."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..canonical.config import Config
from ..canonical.features import features_of
from ..canonical.model import Model
from ..canonical.parts.attention import Attention
from ..canonical.parts.experts import Experts
from ..canonical.parts.latent_attention import LatentAttention
from ..canonical.parts.mlp import Mlp
from ..common.errors import InputError
from ..tensors.dtypes import name_of
from . import registry
from .loading import Adapters, as_model


@dataclass(frozen=True)
class Verdict:
    verdict: str
    """"exact", "caveat" or "refused"."""
    reasons: tuple[str, ...]
    facts: Mapping[str, Any]


@dataclass(frozen=True)
class Inspection:
    source: str | None
    layout: str
    family: str | None
    parameters: int
    size: int
    """Of the weights, in bytes."""
    dtypes: Mapping[str, int]
    """Parameters by dtype."""
    sizes: Mapping[str, int]
    """Those of the first layer that has such a part, or 0. Latent attention counts as one kv head."""
    features: tuple[str, ...]
    tied: bool
    tokenizer: str | None
    stop_ids: tuple[int, ...]
    warnings: tuple[str, ...]
    targets: Mapping[str, Verdict]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def inspect(
    source: Any,
    *,
    tokenizer: Any = None,
    lora: Adapters = None,
    overrides: Mapping[str, Any] | None = None,
    config: Any = None,
) -> Inspection:
    """Describe a model from `load`, or anything that `load` takes. No weights are read or downloaded."""
    model = as_model(source, tokenizer, lora, overrides, config, stream=True)
    config = model.config
    dtypes: Counter[str] = Counter()
    for tensor in model.tensors.values():
        dtypes[name_of(tensor.dtype)] += tensor.size
    return Inspection(
        source=model.origin.source,
        layout=model.layout,
        family=model.family,
        parameters=model.parameters,
        size=sum(tensor.nbytes for tensor in model.tensors.values()),
        dtypes=dict(dtypes.most_common()),
        sizes=_sizes(config),
        features=tuple(features_of(config)),
        tied=config.head.tied,
        tokenizer=model.tokenizer.kind if model.tokenizer else None,
        stop_ids=model.generation.stop_ids,
        warnings=model.warnings,
        targets={target: _verdict(model, target) for target in registry.targets()},
    )


def _sizes(config: Config) -> dict[str, int]:
    attention, latent = config.find(Attention), config.find(LatentAttention)
    mlp, either = config.find(Mlp), attention or latent
    return {
        "layers": len(config.layers),
        "hidden": config.hidden_size,
        "mlp": mlp.width if mlp else 0,
        "heads": either.heads if either else 0,
        "kv_heads": attention.kv_heads if attention else int(latent is not None),
        "head_dim": either.head_dim if either else 0,
        "experts": max((experts.count for experts in config.find_all(Experts)), default=0),
        "vocabulary": config.vocab_size,
        "context": config.context,
    }


def _verdict(model: Model, target: str) -> Verdict:
    exporter = registry.exporter(target)
    try:
        caveats = exporter.judge(model, exporter.options())
    except InputError as error:
        return Verdict("refused", (str(error),), {})
    return Verdict("caveat" if caveats else "exact", tuple(caveats), exporter.facts(model))
