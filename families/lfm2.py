"""LFM2: gated short convolutions in most layers, and attention in the others."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.attention import Attention
from ..canonical.parts.short_conv import ShortConv
from ..common.arithmetic import ceil_div
from ..common.fields import Fields, boolean, count, integer, list_of
from . import llama
from .base.family import Family
from .naming.steps import DepthwiseConv
from .rules import FULL, Draft, Key, OnlyWith, Rotary, epsilon, flag, layer_types, positive

CONV = "conv"


class Mixers:
    def read(self, fields: Fields, draft: Draft) -> None:
        layers = range(draft["layers"])
        attending = fields.get("full_attn_idxs", list_of(integer), layers)
        types = layer_types(fields, len(layers), CONV, FULL) or [FULL if i in attending else CONV for i in layers]
        draft["mixer"] = lambda layer: ShortConv if types[layer] == CONV else Attention

    def write(self, config: Config) -> Mapping[str, Any]:
        return {"layer_types": [CONV if layer.find(ShortConv) else FULL for layer in config.layers]}


class AdjustedWidth:
    """The MLP may be two thirds as wide as stated, times a factor, rounded up to a multiple."""

    def read(self, fields: Fields, draft: Draft) -> None:
        if not fields.get("block_auto_adjust_ff_dim", boolean, False):
            return
        width = 2 * draft["mlp.width"] // 3
        if factor := fields.get("block_ffn_dim_multiplier", positive, None):
            multiple = fields.get("block_multiple_of", count)
            width = ceil_div(int(min(factor * width, 2**53)), multiple) * multiple
        draft["mlp.width"] = width

    def write(self, config: Config) -> Mapping[str, Any]:
        return {"block_auto_adjust_ff_dim": False}


NAMES = llama.NAMES.having(
    {
        **dict.fromkeys(("attn_norm", "short_conv_norm"), "operator_norm"),
        **llama.QK_LAYERNORMS,
        "attn.o": "self_attn.out_proj",
        "short_conv.in": "conv.in_proj",
        "short_conv.conv": "conv.conv",
        "short_conv.out": "conv.out_proj",
        "mlp_norm": "ffn_norm",
        "mlp.gate": "feed_forward.w1",
        "mlp.up": "feed_forward.w3",
        "mlp.down": "feed_forward.w2",
        "final_norm": "embedding_norm",
    },
    DepthwiseConv("short_conv.conv"),
)

LFM2 = Family(
    "lfm2",
    "Lfm2ForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288, "num_key_value_heads": 8}
    | {"max_position_embeddings": 128000, "rope_theta": 1e6, "norm_eps": 1e-5, "tie_word_embeddings": True}
    | {"conv_L_cache": 3, "block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256},
    (
        *llama.SHAPES,
        AdjustedWidth(),
        epsilon("norm_eps"),
        Rotary(),
        Mixers(),
        OnlyWith(ShortConv, (Key("conv_L_cache", "short_conv.conv_width"), *flag("conv_bias", "short_conv.bias"))),
    ),
    [NAMES],
    {"attention.qk_norm": True},
    synonyms={"block_ff_dim": "intermediate_size", "tie_embedding": "tie_word_embeddings"},
)
