"""Writes version 2 of the extended profile's config. Users hold such files, so nothing here may change."""

from __future__ import annotations

from typing import Any

from ...canonical.config import Config
from ...canonical.features import features_of
from ...canonical.parts import rope
from ...canonical.parts.attention import Attention
from ...canonical.parts.base import Part
from ...canonical.parts.delta_net import DeltaNet
from ...canonical.parts.embedding import Embedding, LmHead
from ...canonical.parts.experts import Experts, Router
from ...canonical.parts.latent_attention import LatentAttention
from ...canonical.parts.layer import Layer, Sublayer
from ...canonical.parts.layer_inputs import LayerInputGate, LayerInputs
from ...canonical.parts.mamba2 import Mamba2
from ...canonical.parts.mlp import Mlp
from ...canonical.parts.norm import Norm
from ...canonical.parts.positions import Alibi, QueryTemperature
from ...canonical.parts.short_conv import ShortConv

FEATURES = (
    *("rope-scaling", "partial-rotary", "no-rope", "learned-positions", "head-size", "qkv-bias", "output-bias"),
    *("qk-norm", "attention-scale", "sliding-window", "attention-soft-cap", "qkv-clip", "ungated-mlp", "mlp-bias"),
    *("experts", "unnormalized-experts", "gelu-erf", "gelu-tanh", "quick-gelu", "relu", "relu2", "layer-norm"),
    *("norm-offset", "post-norm", "parallel-block", "output-norms", "no-final-norm", "embedding-scale"),
    *("projected-embedding", "head-bias", "logit-soft-cap", "mixed-layers"),
    *("no-norm-gain", "rms-norm-bias", "no-norm-bias", "mixed-norms", "parallel-norms", "no-input-norm"),
    *("other-sublayers", "residual-scale", "layer-gain", "embedding-norm", "logit-scale", "proportional-rope"),
    *("alibi", "alibi-max-bias", "scaled-alibi", "qk-norm-across-heads", "qk-norm-for-each-head", "chunked-attention"),
    *("query-temperature", "attention-sinks", "attention-gate", "v-norm", "v-from-k", "shared-kv", "mlp-limit"),
    *("mlp-up-offset", "sigmoid-routing", "selection-bias", "grouped-routing", "groups-by-best-expert"),
    *("routing-scale", "sparse-mixer", "router-bias", "router-norm", "expert-scales", "weighted-expert-inputs"),
    *("shared-experts", "shared-expert-gate", "expert-branch-norms", "layer-inputs", "layer-input-gate"),
    *("latent-attention", "latent-attention-bias", "mamba2", "delta-net", "short-conv"),
)
"""All that it can hold, in the order in which a file lists them."""
KEYS: dict[type[Part], str] = {
    Config: "hidden_size context embedding layers final_norm head",
    Embedding: "vocab_size scale projected_from learned_positions norm layer_inputs",
    LayerInputs: "width norm",
    LmHead: "tied bias scale soft_cap",
    Layer: "sublayers parallel gain",
    Sublayer: "op before after on_sum scale",
    Norm: "kind eps gain offset bias",
    Attention: "heads kv_heads head_dim rope qkv_bias out_bias qk_norm qk_norm_span scale window soft_cap qkv_clip "
    "alibi chunk temperature sinks gated v_norm v_from_k kv_layer",
    Alibi: "max_bias scaled",
    QueryTemperature: "strength period offset",
    rope.Rope: "theta dims scaling still_pairs",
    rope.LinearScaling: "kind factor",
    rope.DynamicScaling: "kind factor original_context",
    rope.Llama3Scaling: "kind factor original_context low_freq_factor high_freq_factor",
    rope.YarnScaling: "kind factor original_context magnitude beta_fast beta_slow truncate",
    rope.LongRopeScaling: "kind short long original_context magnitude",
    LatentAttention: "heads q_rank kv_rank plain_dim value_dim rope norm bias scale",
    Mlp: "width activation gated bias limit up_offset",
    Experts: "expert count active router shared shared_gate branch_norm",
    Router: "score renormalize selection_bias groups active_groups group_score scale mixer_epsilon bias norm "
    "expert_scales weighs_inputs",
    LayerInputGate: "width activation",
    Mamba2: "heads head_dim state_size groups conv_width conv_bias norm norm_groups bias least_step most_step",
    DeltaNet: "key_heads value_heads key_dim value_dim conv_width norm",
    ShortConv: "conv_width bias",
}
"""The keys of each part's object."""
_OP_KINDS: dict[type[Part], str] = {
    Attention: "attention",
    LatentAttention: "latent-attention",
    Mlp: "mlp",
    Experts: "experts",
    LayerInputGate: "layer-input-gate",
    Mamba2: "mamba2",
    DeltaNet: "delta-net",
    ShortConv: "short-conv",
}


def ext_features(config: Config) -> list[str]:
    return sorted(features_of(config), key=FEATURES.index)


def ext_config(part: Part) -> dict[str, Any]:
    """The object of a config, or of any part of it. The model has no feature beyond `FEATURES`."""
    stored = {key: _value(getattr(part, key)) for key in _entry(KEYS, part).split()}
    if isinstance(part, Sublayer):
        stored["op"] = {"kind": _entry(_OP_KINDS, part.op)} | stored["op"]
    return stored


def _value(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_value(each) for each in value]
    return ext_config(value) if isinstance(value, Part) else value


def _entry(table: dict[type[Part], str], part: Part) -> str:
    return next(table[kind] for kind in type(part).__mro__ if kind in table)
