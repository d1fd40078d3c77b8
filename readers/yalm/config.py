"""The model that a file's metadata describes."""

from __future__ import annotations

from typing import Any

from ...canonical.config import Config
from ...canonical.features import features_of
from ...canonical.parts.attention import Attention
from ...canonical.parts.embedding import Embedding, LmHead
from ...canonical.parts.experts import Experts
from ...canonical.parts.mlp import Activation, Mlp
from ...canonical.parts.norm import Norm
from ...canonical.parts.rope import Rope
from ...canonical.parts.wiring import Wiring
from ...common import limits
from ...common.errors import InputError, UnsupportedError, listing
from ...common.fields import Fields, count, integer, list_of, number, text
from ...runtime_formats.checks import AGAIN
from ...runtime_formats.text import parse_json
from . import version1, version2

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu": "gelu-tanh"}


def embedded_json(metadata: Fields, key: str) -> Any:
    return parse_json(metadata.get(key, text).encode(errors="replace"), f"The key {key} of {metadata.origin}")


def read_upstream_config(metadata: Fields, tied: bool) -> Config:
    activation, norm = metadata.get("act_type", text), metadata.get("norm_type", text)
    if activation not in _ACTIVATIONS or norm != "rmsnorm":
        raise InputError(f"{metadata.origin}: yalm has no act_type {activation} with norm_type {norm}. {AGAIN}")
    attention = Attention(
        metadata.get("n_heads", count),
        metadata.get("n_kv_heads", count),
        metadata.get("head_dim", count),
        Rope(metadata.get("rope_theta", number), metadata.get("rotary_dim", count)),
        qkv_clip=metadata.get("qkv_clip", number, None),
    )
    mlp = Mlp(metadata.get("hidden_dim", count), _ACTIVATIONS[activation])
    total = metadata.get("n_experts", integer, 0)
    experts = Experts(mlp, total, metadata.get("n_experts_active", count)) if total else None
    rms = Norm(eps=metadata.get("norm_eps", number))
    layers = metadata.get("n_layers", count)
    limits.within(f"The layer count of {metadata.origin}", layers, limits.LAYERS)
    return Config(
        metadata.get("dim", count),
        metadata.get("max_seq_len", count),
        Embedding(metadata.get("vocab_size", count)),
        (Wiring(rms).layer(attention, experts or mlp),) * layers,
        rms,
        LmHead(tied),
    )


def extended_version(metadata: Fields) -> int:
    version = metadata.get("ext_version", text)
    if version not in ("1", "2"):
        raise _too_new(metadata, f"version {version}")
    return int(version)


def read_extended_config(metadata: Fields) -> Config:
    if extended_version(metadata) == 2:
        return version2.read_ext_config(embedded_json(metadata, "ext_config"), metadata.origin)
    declared = Fields({"ext_features": embedded_json(metadata, "ext_features")}, metadata.origin)
    features = set(declared.get("ext_features", list_of(text)))
    if unknown := features - version1.FEATURES:
        raise _too_new(metadata, listing(sorted(unknown)))
    config = version1.read_ext_config(embedded_json(metadata, "ext_config"), metadata.origin)
    if differing := features ^ set(features_of(config)):
        raise InputError(f"{metadata.origin}: ext_features and ext_config disagree on {listing(differing)}. {AGAIN}")
    return config


def _too_new(metadata: Fields, unknown: str) -> UnsupportedError:
    return UnsupportedError(f"{metadata.origin} needs {unknown} of the extended profile. Upgrade weightcast.")
