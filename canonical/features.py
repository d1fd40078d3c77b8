"""Names for every way in which a config can differ from a plain Llama.

An exporter lists the features that it expresses and is refused all others, so a field added to `Config` must get a
name here. The names are public: users pass them to `--drop`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ..common.errors import InputError, listing, suggestion
from .config import Attention, Config, Mlp


@dataclass(frozen=True)
class Feature:
    description: str
    present: Callable[[Config], bool]
    remove: Callable[[Config], Config] | None = None
    """Set where the model is still usable without the feature."""


def _attention(test: Callable[[Attention], object]) -> Callable[[Config], bool]:
    return lambda config: any(test(layer.attention) for layer in config.layers)


def _mlp(test: Callable[[Mlp], object]) -> Callable[[Config], bool]:
    return lambda config: any(test(layer.mlp) for layer in config.layers)


def _activation(name: str) -> Feature:
    return Feature(f"the {name} activation", _mlp(lambda mlp: mlp.activation == name))


def _unscaled(attention: Attention) -> Attention:
    return replace(attention, rope=attention.rope and replace(attention.rope, scaling=None))


def _layers_differ(config: Config) -> bool:
    return len({replace(layer, attention=replace(layer.attention, window=None)) for layer in config.layers}) > 1


FEATURES: dict[str, Feature] = {
    "rope-scaling": Feature(
        "rope scaling", _attention(lambda a: a.rope and a.rope.scaling), lambda c: c.map_attention(_unscaled)
    ),
    "partial-rotary": Feature("rope on part of each head", _attention(lambda a: a.rope and a.rope.dims < a.head_dim)),
    "no-rope": Feature("attention without rope", _attention(lambda a: a.rope is None)),
    "learned-positions": Feature("learned positions", lambda c: c.embedding.learned_positions),
    "head-size": Feature(
        "a head size other than hidden size / heads",
        lambda c: any(layer.attention.heads * layer.attention.head_dim != c.hidden_size for layer in c.layers),
    ),
    "qkv-bias": Feature("biases on q, k and v", _attention(lambda a: a.qkv_bias)),
    "output-bias": Feature("a bias on the attention output", _attention(lambda a: a.out_bias)),
    "qk-norm": Feature("norms on q and k", _attention(lambda a: a.qk_norm)),
    "attention-scale": Feature(
        "its own attention scale", _attention(lambda a: not math.isclose(a.score_scale, a.head_dim**-0.5))
    ),
    "sliding-window": Feature(
        "a sliding window",
        _attention(lambda a: a.window),
        lambda c: c.map_attention(lambda a: replace(a, window=None)),
    ),
    "attention-soft-cap": Feature(
        "a soft cap on attention scores",
        _attention(lambda a: a.soft_cap),
        lambda c: c.map_attention(lambda a: replace(a, soft_cap=None)),
    ),
    "qkv-clip": Feature("a clamp on q, k and v", _attention(lambda a: a.qkv_clip)),
    "ungated-mlp": Feature("an MLP without a gate", _mlp(lambda m: not m.gated)),
    "mlp-bias": Feature("MLP biases", _mlp(lambda m: m.bias)),
    "experts": Feature("a mixture of experts", _mlp(lambda m: m.experts)),
    "unnormalized-experts": Feature(
        "expert weights that do not sum to 1", _mlp(lambda m: m.experts and not m.experts.renormalize)
    ),
    **{name: _activation(name) for name in ("gelu-erf", "gelu-tanh", "quick-gelu", "relu", "relu2")},
    "layer-norm": Feature("LayerNorm", lambda c: c.norm.kind == "layer"),
    "norm-offset": Feature("norm gains stored as weight + 1", lambda c: c.norm.offset),
    "post-norm": Feature("post-norm blocks", lambda c: c.norm.placement == "post"),
    "parallel-block": Feature("attention and MLP side by side", lambda c: c.norm.placement == "parallel"),
    "output-norms": Feature("norms on the attention and MLP outputs", lambda c: c.norm.on_outputs),
    "no-final-norm": Feature("no final norm", lambda c: not c.norm.final),
    "embedding-scale": Feature("scaled embeddings", lambda c: c.embedding.scale != 1),
    "projected-embedding": Feature("projected embeddings", lambda c: c.embedding.projected_from is not None),
    "head-bias": Feature("a bias on the output head", lambda c: c.embedding.head_bias),
    "logit-soft-cap": Feature(
        "a soft cap on logits",
        lambda c: c.embedding.logit_soft_cap is not None,
        lambda c: c.with_embedding(logit_soft_cap=None),
    ),
    "mixed-layers": Feature("layers that differ in more than their window", _layers_differ),
}

DROPPABLE = tuple(name for name, feature in FEATURES.items() if feature.remove)


def features_of(config: Config) -> list[str]:
    return [name for name, feature in FEATURES.items() if feature.present(config)]


def without(config: Config, name: str) -> Config:
    """`config` with a droppable feature taken out. No tensor changes."""
    if name not in FEATURES:
        raise InputError(f"--drop {name}: there is no such feature. {suggestion(name, DROPPABLE)}")
    remove = FEATURES[name].remove
    if remove is None:
        raise InputError(f"--drop {name}: the model would be useless without it. Droppable: {listing(DROPPABLE)}.")
    return remove(config)
