"""StableLM. Its 12B has attention and MLP side by side, and a norm of its own for each head of q and k."""

from __future__ import annotations

from . import gpt_neox, llama
from .base.family import Family
from .rules import Key, Rotary, Switch, flag
from .rules.rope_scaling import SHARE

HEAD_NORMS = {"attention.qk_norm": True, "attention.qk_norm_span": "each-head", "attention.qk_norm.bias": False}

STABLELM = Family(
    "stablelm",
    "StableLmForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 50304, "hidden_size": 2560, "intermediate_size": 6912, "num_key_value_heads": 32}
    | {"max_position_embeddings": 4096, "layer_norm_eps": 1e-5, SHARE: 0.25},
    (
        *gpt_neox.RULES,
        Key("num_key_value_heads", "attention.kv_heads"),
        Rotary(partial=True),
        *flag("use_qkv_bias", "attention.qkv_bias"),
        Switch("qk_layernorm", HEAD_NORMS),
        Switch("use_parallel_residual", {"wiring.placement": "parallel"}),
    ),
    [llama.NAMES.having({module: name + ".norms.{head}" for module, name in llama.QK_LAYERNORMS.items()})],
    {"norm.kind": "layer"},
    ships_code=True,
)
