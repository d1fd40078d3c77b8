"""Phi 1, 1.5 and 2, in transformers' layout and in those of the code that first came with them."""

from __future__ import annotations

from dataclasses import replace

from ..canonical.parts.rope import rotary_share
from ..common.arithmetic import ceil_div
from ..common.fields import Fields, count
from . import llama
from .base.family import Family
from .naming import QKV
from .naming.steps import InterleaveHeads
from .rules import ALL_BIASES, Activation, epsilon
from .rules.rope import Rotary
from .rules.rope_scaling import SHARE


def upgrade(fields: Fields) -> Fields:
    """Early configs have GPT-2's keys, under any of the three model types."""
    if "n_embd" not in fields and fields.raw("model_type") not in ("mixformer-sequential", "phi-msft"):
        return fields
    hidden, heads = fields.get("n_embd", count, 1024), fields.get("n_head", count, 16)
    head_dim, multiple = max(1, hidden // heads), fields.get("pad_vocab_size_multiple", count, 64)
    values = {
        "hidden_size": hidden,
        "intermediate_size": fields.get("n_inner", count, 4 * hidden),
        "num_hidden_layers": fields.get("n_layer", count, 20),
        "num_attention_heads": heads,
        "num_key_value_heads": fields.get("n_head_kv", count, heads),
        "max_position_embeddings": fields.get("n_positions", count, 2048),
        "hidden_act": fields.raw("activation_function") or "gelu_new",
        "layer_norm_eps": fields.raw("layer_norm_epsilon") or 1e-5,
        SHARE: rotary_share(min(fields.get("rotary_dim", count, 32), head_dim), head_dim),
        **fields.values,
        "vocab_size": ceil_div(fields.get("vocab_size", count, 50304), multiple) * multiple,
    }
    return Fields(values, fields.origin, asked=fields.asked)


NAMES = llama.NAMES.having(
    {"attn.o": "self_attn.dense", "mlp.up": "mlp.fc1", "mlp.down": "mlp.fc2", "final_norm": "final_layernorm"}
)
MIXER = NAMES.having({"attn_norm": "ln", **dict.fromkeys(QKV, "mixer.Wqkv"), "attn.o": "mixer.out_proj"})

PHI = Family(
    "phi",
    "PhiForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 51200, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}
    | {"layer_norm_eps": 1e-5, SHARE: 0.5, "hidden_act": "gelu_new"},
    (*llama.SHAPES, epsilon("layer_norm_eps"), Activation("hidden_act"), Rotary(partial=True)),
    [
        NAMES,
        NAMES.having(dict.fromkeys(QKV, "self_attn.query_key_value"), InterleaveHeads()),
        replace(
            MIXER.having({"embed": "transformer.embd.wte", "final_norm": "lm_head.ln", "head": "lm_head.linear"}),
            base="",
            layer="transformer.h.{}.",
        ),
        replace(
            MIXER.having({"embed": "layers.0.wte", "final_norm": "layers.{end}.ln", "head": "layers.{end}.linear"}),
            base="",
            first_layer=1,
        ),
    ],
    ALL_BIASES | {"norm.kind": "layer", "wiring.placement": "parallel", "mlp.gated": False, "head.bias": True},
    aliases=["phi-msft", "mixformer-sequential", "MixFormerSequentialForCausalLM"],
    upgrade=upgrade,
    ships_code=True,
)
