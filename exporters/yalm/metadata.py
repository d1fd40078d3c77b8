"""The keys that describe the model."""

from __future__ import annotations

import json

from ...canonical.config import Config
from ...canonical.model import DecoderModel
from ...canonical.parts.attention import Attention
from ...canonical.parts.experts import Experts
from ...canonical.parts.mlp import Mlp
from ...canonical.parts.norm import Norm
from . import version2
from .profile import Profile


def model_metadata(model: DecoderModel, profile: Profile) -> dict[str, str]:
    config = model.config
    values = {"arch": f"{(model.family or 'llama').title().replace('_', '')}ForCausalLM", "dtype": profile.weights}
    values |= _upstream_keys(config, profile.context)
    if profile.name == "extended":
        values |= {
            "dtype": f"{profile.weights}+ext",  # Upstream aborts on this, where it would ignore what it cannot run.
            "ext_version": "2",
            "ext_features": json.dumps(version2.ext_features(config)),
            "ext_config": json.dumps(version2.ext_config(config), separators=(",", ":")),
        }
    return values


def _upstream_keys(config: Config, context: int) -> dict[str, str]:
    """They describe the first layer, with a stand-in for a part that it lacks."""
    layer = config.layers[0]
    attention, mlp = layer.find(Attention) or Attention(1, 1, 1), layer.find(Mlp) or Mlp(1)
    experts = layer.find(Experts)
    values = {
        "dim": config.hidden_size,
        "hidden_dim": mlp.width,
        "head_dim": attention.head_dim,
        "n_layers": len(config.layers),
        "n_heads": attention.heads,
        "n_kv_heads": attention.kv_heads,
        "vocab_size": config.vocab_size,
        "max_seq_len": context,
        "rope_theta": attention.rope.theta if attention.rope else 1.0,
        "rotary_dim": attention.rope.dims if attention.rope else 0,
        "norm_eps": (layer.find(Norm) or Norm()).eps,
        "norm_type": "rmsnorm",
        "act_type": "silu" if mlp.activation == "silu" else "gelu",
        "n_experts": experts and experts.count,
        "n_experts_active": experts and experts.active,
        "qkv_clip": attention.qkv_clip,
    }
    return {key: str(value) for key, value in values.items() if value is not None}
