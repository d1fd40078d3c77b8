"""Writes version 1 of the extended profile's config. Users hold such files, so nothing here may change."""

from __future__ import annotations

from typing import Any

from ...canonical.config import Config
from ...canonical.features import features_of
from ...canonical.parts.attention import Attention
from ...canonical.parts.layer import Layer
from ...canonical.parts.rope import Rope

FEATURES = (
    *("rope-scaling", "partial-rotary", "no-rope", "learned-positions", "head-size", "qkv-bias", "output-bias"),
    *("qk-norm", "attention-scale", "sliding-window", "attention-soft-cap", "qkv-clip", "ungated-mlp", "mlp-bias"),
    *("experts", "unnormalized-experts", "gelu-erf", "gelu-tanh", "quick-gelu", "relu", "relu2", "layer-norm"),
    *("norm-offset", "post-norm", "parallel-block", "output-norms", "no-final-norm", "embedding-scale"),
    *("projected-embedding", "head-bias", "logit-soft-cap", "mixed-layers"),
)
"""All that it can hold, in the order in which a file lists them."""
_SCALING_KEYS = {
    "linear": ("factor",),
    "dynamic": ("factor", "original_context"),
    "llama3": ("factor", "original_context", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "original_context", "magnitude", "beta_fast", "beta_slow", "truncate"),
    "longrope": ("short", "long", "original_context", "magnitude"),
}


def ext_features(config: Config) -> list[str]:
    return sorted(features_of(config), key=FEATURES.index)


def ext_config(config: Config) -> dict[str, Any]:
    """For a model with no feature beyond `FEATURES`."""
    embedding, head, wiring = config.embedding, config.head, config.wiring
    return {
        "hidden_size": config.hidden_size,
        "context": config.context,
        "embedding": {
            "vocab_size": embedding.vocab_size,
            "tied": head.tied,
            "scale": embedding.scale,
            "projected_from": embedding.projected_from,
            "learned_positions": embedding.learned_positions,
            "head_bias": head.bias,
            "logit_soft_cap": head.soft_cap,
        },
        "norm": {
            "kind": wiring.norm.kind,
            "eps": wiring.norm.eps,
            "placement": wiring.placement,
            "on_outputs": wiring.output_norms,
            "offset": wiring.norm.offset,
            "final": config.final_norm is not None,
        },
        "layers": [{"attention": _attention(layer.attention), "mlp": _mlp(layer)} for layer in config.layers],
    }


def _attention(attention: Attention) -> dict[str, Any]:
    return {
        "heads": attention.heads,
        "kv_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "rope": attention.rope and _rope(attention.rope),
        "qkv_bias": attention.qkv_bias,
        "out_bias": attention.out_bias,
        "qk_norm": attention.qk_norm is not None,
        "scale": attention.scale,
        "window": attention.window,
        "soft_cap": attention.soft_cap,
        "qkv_clip": attention.qkv_clip,
    }


def _rope(rope: Rope) -> dict[str, Any]:
    scaling = rope.scaling and {key: getattr(rope.scaling, key) for key in (*_SCALING_KEYS[rope.scaling.kind], "kind")}
    return {"theta": rope.theta, "dims": rope.dims, "scaling": scaling}


def _mlp(layer: Layer) -> dict[str, Any]:
    mlp, experts = layer.mlp, layer.experts
    routing = experts and {"count": experts.count, "active": experts.active, "renormalize": experts.router.renormalize}
    return {"width": mlp.width, "activation": mlp.activation, "gated": mlp.gated, "bias": mlp.bias, "experts": routing}
