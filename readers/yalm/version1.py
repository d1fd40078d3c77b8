"""Reads version 1 of the extended profile's config. Users hold such files, so all that it takes must stay."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...canonical.config import Config
from ...canonical.parts import rope
from ...canonical.parts.attention import Attention
from ...canonical.parts.embedding import Embedding, LmHead
from ...canonical.parts.experts import Experts, Router
from ...canonical.parts.layer import Layer
from ...canonical.parts.mlp import Mlp
from ...canonical.parts.norm import Norm
from ...canonical.parts.wiring import Wiring
from ...common.fields import boolean, integer, number
from .schema import Built, Choice, Nullable, OneOf, parse

FEATURES = frozenset(
    """rope-scaling partial-rotary no-rope learned-positions head-size qkv-bias output-bias qk-norm attention-scale
    sliding-window attention-soft-cap qkv-clip ungated-mlp mlp-bias experts unnormalized-experts gelu-erf gelu-tanh
    quick-gelu relu relu2 layer-norm norm-offset post-norm parallel-block output-norms no-final-norm embedding-scale
    projected-embedding head-bias logit-soft-cap mixed-layers""".split()  # noqa: SIM905
)
ACTIVATION = Choice(("silu", "gelu-erf", "gelu-tanh", "quick-gelu", "relu", "relu2"))
_STRETCH = {"factor": number, "original_context": integer}
SCALING = OneOf(
    {
        "linear": Built(rope.LinearScaling, factor=number),
        "dynamic": Built(rope.DynamicScaling, **_STRETCH),
        "llama3": Built(rope.Llama3Scaling, **_STRETCH, low_freq_factor=number, high_freq_factor=number),
        "yarn": Built(
            rope.YarnScaling, **_STRETCH, magnitude=number, beta_fast=number, beta_slow=number, truncate=boolean
        ),
        "longrope": Built(
            rope.LongRopeScaling, short=[number], long=[number], original_context=integer, magnitude=number
        ),
    }
)
_ATTENTION = {
    "heads": integer,
    "kv_heads": integer,
    "head_dim": integer,
    "rope": Nullable(Built(rope.Rope, theta=number, dims=integer, scaling=Nullable(SCALING))),
    "qkv_bias": boolean,
    "out_bias": boolean,
    "qk_norm": boolean,
    "scale": Nullable(number),
    "window": Nullable(integer),
    "soft_cap": Nullable(number),
    "qkv_clip": Nullable(number),
}
_MLP = {
    "width": integer,
    "activation": ACTIVATION,
    "gated": boolean,
    "bias": boolean,
    "experts": Nullable({"count": integer, "active": integer, "renormalize": boolean}),
}
_SCHEMA = {
    "hidden_size": integer,
    "context": integer,
    "embedding": {
        "vocab_size": integer,
        "tied": boolean,
        "scale": number,
        "projected_from": Nullable(integer),
        "learned_positions": boolean,
        "head_bias": boolean,
        "logit_soft_cap": Nullable(number),
    },
    "norm": {
        "kind": Choice(("rms", "layer")),
        "eps": number,
        "placement": Choice(("pre", "post", "parallel")),
        "on_outputs": boolean,
        "offset": boolean,
        "final": boolean,
    },
    "layers": [{"attention": _ATTENTION, "mlp": _MLP}],
}


def read_ext_config(value: Any, origin: str) -> Config:
    stored = parse(_SCHEMA, value, origin, "ext_config")
    ends, norms = stored["embedding"], stored["norm"]
    norm = Norm(norms["kind"], norms["eps"], offset=norms["offset"], bias=norms["kind"] == "layer")
    wiring = Wiring(norm, norms["placement"], norms["on_outputs"])
    return Config(
        stored["hidden_size"],
        stored["context"],
        Embedding(ends["vocab_size"], ends["scale"], ends["projected_from"], ends["learned_positions"]),
        tuple(_layer(layer, wiring) for layer in stored["layers"]),
        norm if norms["final"] else None,
        LmHead(ends["tied"], ends["head_bias"], ends["logit_soft_cap"]),
    )


def _layer(stored: Mapping[str, Any], wiring: Wiring) -> Layer:
    attention, mlp, experts = stored["attention"], stored["mlp"], stored["mlp"]["experts"]
    parts = {"qk_norm": wiring.norm if attention["qk_norm"] else None}
    dense = Mlp(mlp["width"], mlp["activation"], mlp["gated"], mlp["bias"])
    mixture = experts and Experts(
        dense, experts["count"], experts["active"], Router(renormalize=experts["renormalize"])
    )
    return wiring.layer(Attention(**attention | parts), mixture or dense)
