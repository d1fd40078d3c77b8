"""Cohere's Command R, and Cohere 2, in which only the windowed layers have rope."""

from __future__ import annotations

from . import llama
from .base.family import Family
from .naming.steps import InterleaveRope, RowForEachHead
from .rules import Activation, Key, Rotary, Rule, Switch, Window, all_but_every, epsilon, positive
from .rules.rope_by_layer import RopeInWindowsOnly

RULES: tuple[Rule, ...] = (
    *llama.SHAPES,
    epsilon("layer_norm_eps"),
    Activation("hidden_act"),
    Rotary(),
    *llama.ATTENTION_BIAS,
    Key("logit_scale", "head.scale", positive),
)
DEFAULTS = (
    llama.DEFAULTS
    | {"vocab_size": 256000, "hidden_size": 8192, "intermediate_size": 22528, "num_hidden_layers": 40}
    | {"num_attention_heads": 64, "max_position_embeddings": 8192, "layer_norm_eps": 1e-5}
    | {"logit_scale": 0.0625, "tie_word_embeddings": True}
)
FIXED = {"norm.kind": "layer", "norm.bias": False, "wiring.placement": "parallel"}
NAMES = llama.NAMES.having({}, InterleaveRope(), RowForEachHead())

COHERE = Family(
    "cohere",
    "CohereForCausalLM",
    DEFAULTS | {"rope_theta": 5e5},
    (*RULES, Switch("use_qk_norm", {"attention.qk_norm": True, "attention.qk_norm_span": "each-head"})),
    [NAMES],
    FIXED,
)

COHERE2 = Family(
    "cohere2",
    "Cohere2ForCausalLM",
    DEFAULTS | {"sliding_window": 4096},
    (*RULES, RopeInWindowsOnly(Window(all_but_every(4, "sliding_window_pattern")))),
    [NAMES],
    FIXED,
)
