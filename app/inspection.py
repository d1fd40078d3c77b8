"""`inspect`: what a checkpoint is, and each target's verdict on it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..canonical.config import Config
from ..canonical.features import features_of
from ..canonical.model import DecoderModel, Model
from ..canonical.parts.attention import Attention
from ..canonical.parts.compressed_attention import CompressedAttention
from ..canonical.parts.experts import Experts
from ..canonical.parts.latent_attention import LatentAttention
from ..canonical.parts.mlp import Mlp
from ..common.errors import InputError
from ..common.fields import count
from ..exporters.gguf.fit import fit
from ..exporters.gguf.mixes import MIXES
from ..exporters.gguf.ollama import fit_for_ollama
from ..exporters.hf.pytorch_backend import LISTED, class_of
from ..exporters.hf.quant.offers import quants_by_engine
from ..exporters.serving.cells import engines_for
from ..families import family_named
from ..runtime_formats.text import read_fields
from . import registry
from .loading import Adapters, as_model
from .weight_summary import EXPERT_COUNT_KEYS, stated_count, summarize

_PREDICTS_TOKENS = r"LM|Generation|Causal"
"""In the name of a class that has an lm_head."""
_STATED_SIZES = {
    "layers": ("num_hidden_layers", "n_layer", "num_layers", "n_layers"),
    "hidden": ("hidden_size", "n_embd", "d_model"),
    "mlp": ("intermediate_size", "ffn_dim", "n_inner"),
    "heads": ("num_attention_heads", "n_head", "num_heads", "attention_heads"),
    "kv_heads": ("num_key_value_heads",),
    "head_dim": ("head_dim",),
    "experts": EXPERT_COUNT_KEYS,
    "vocabulary": ("vocab_size",),
    "context": ("max_position_embeddings", "n_positions"),
}
"""The keys by which the config of a model known by name usually gives them."""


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
    """Of the weights as they are stored, in bytes."""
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
    depth: str
    """"modelled", or "by name"."""
    architecture: str | None
    """Its class in transformers."""
    active_parameters: int
    """Without the experts that a token is not routed to."""
    quantization: str | None
    split: Mapping[str, int]
    """The tp and pp of a TensorRT-LLM checkpoint."""
    parts: Mapping[str, int]
    """Bytes by part of the model, the largest first."""
    trtllm_pytorch_backend: bool
    """Whether TensorRT-LLM's PyTorch backend lists the class."""
    engines: Mapping[str, tuple[str, ...]]
    """For each value of `--for`, the values of `--quant` that go with it. "none" stands for floats."""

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
    weights, architecture = summarize(model), _architecture(model)
    stated = model.checkpoint.config if model.checkpoint else {}
    if isinstance(model, DecoderModel):
        sizes, features, tied = _sizes(model.config), tuple(features_of(model.config)), model.config.head.tied
    else:
        sizes = {name: stated_count(stated, *keys) for name, keys in _STATED_SIZES.items()}
        predicts_tokens = architecture is None or re.search(_PREDICTS_TOKENS, architecture) is not None
        features = ()
        tied = predicts_tokens and stated.get("tie_word_embeddings") is not False and "lm_head" not in weights.parts
    targets = {target: _verdict(model, target) for target in registry.targets()}
    return Inspection(
        source=model.origin.source,
        layout=model.layout,
        family=model.family,
        sizes=sizes,
        features=features,
        tied=tied,
        tokenizer=model.tokenizer.kind if model.tokenizer else None,
        stop_ids=model.generation.stop_ids,
        warnings=model.warnings,
        targets=targets,
        depth=model.depth,
        architecture=architecture,
        split=_split(model),
        trtllm_pytorch_backend=architecture in LISTED,
        engines=_engines(model, targets),
        **weights._asdict(),
    )


def _architecture(model: Model) -> str | None:
    if model.checkpoint and (stated := class_of(model.checkpoint.config)):
        return stated
    family = family_named(model.family) if isinstance(model, DecoderModel) else None
    return family.architecture if family else None


def _split(model: Model) -> dict[str, int]:
    if model.layout != "trtllm" or model.folder is None:
        return {}
    mapping = read_fields(model.folder / "config.json").section("mapping")
    return {name: mapping.get(f"{name}_size", count, 1) for name in ("tp", "pp")}


def _sizes(config: Config) -> dict[str, int]:
    attention, latent = config.find(Attention), config.find(LatentAttention) or config.find(CompressedAttention)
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


def _engines(model: Model, targets: Mapping[str, Verdict]) -> dict[str, tuple[str, ...]]:
    engines = dict.fromkeys((*engines_for("hf"), *engines_for("gguf")), tuple[str, ...]())
    if targets["hf"].verdict != "refused":
        engines |= quants_by_engine(model)
    if targets["gguf"].verdict != "refused":
        engines["llama.cpp"] = ("none", *MIXES)
        with suppress(InputError):  # By the layers alone. The tokenizer would take longer than all the rest.
            fit_for_ollama(fit(model.as_whole()), splitting=None, notes=[], is_asked_for=True)
            engines["ollama"] = engines["llama.cpp"]
    return engines


def _verdict(model: Model, target: str) -> Verdict:
    exporter = registry.exporter(target)
    try:
        model = exporter.narrow(model)
        caveats = exporter.judge(model, exporter.options())
        if exporter.suffix and model.tokenizer is None:  # A single file may have to hold one.
            exporter.plan(model, exporter.options(), f"model{exporter.suffix}")
    except InputError as error:
        return Verdict("refused", (str(error),), {})
    return Verdict("caveat" if caveats else "exact", tuple(caveats), exporter.facts(model))
