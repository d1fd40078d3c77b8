"""OLMo 1, whose norms have no weights, and OLMoE.

OLMo 2's norms follow each sublayer, and its q and k norms span all heads. OLMo 3 adds windows in three layers of four,
whose rope is not scaled.
"""

from __future__ import annotations

from ..common.fields import Fields, number
from . import llama
from .base.family import Family
from .portable import OLMO3_THETA
from .rules import SLIDING, Activation, Draft, ExpertLayers, Key, Rotary, Rule, Window, all_but_every, flag, positive
from .rules.rope_by_layer import TwoRopes

DEFAULTS = llama.DEFAULTS | {"vocab_size": 50304}

OLMO = Family(
    "olmo",
    "OlmoForCausalLM",
    DEFAULTS,
    (
        *llama.SHAPES,
        Activation("hidden_act"),
        Rotary(),
        *llama.ATTENTION_BIAS,
        Key("clip_qkv", "attention.qkv_clip", positive, optional=True),
    ),
    [llama.NAMES],
    {"norm.kind": "layer", "norm.gain": False, "norm.bias": False},
)

OLMOE = Family(
    "olmoe",
    "OlmoeForCausalLM",
    DEFAULTS
    | {"hidden_size": 2048, "intermediate_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 16}
    | {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "num_experts": 64, "num_experts_per_tok": 8},
    (
        *llama.DECODER,
        *llama.ATTENTION_BIAS,
        ExpertLayers(("num_experts",)),
        *flag("norm_topk_prob", "experts.router.renormalize", null=False),
    ),
    [llama.SEPARATE_EXPERTS, llama.STACKED_EXPERTS],
    {"attention.qk_norm": True, "attention.qk_norm_span": "all"},
    synonyms={"num_local_experts": "num_experts"},
)

LATER_NAMES = llama.NAMES.having(
    {"attn_out_norm": "post_attention_layernorm", "mlp_out_norm": "post_feedforward_layernorm"}
)
LATER_NORMS = {
    "wiring.placement": "none",
    "wiring.output_norms": True,
    "attention.qk_norm": True,
    "attention.qk_norm_span": "all",
}

OLMO2 = Family(
    "olmo2",
    "Olmo2ForCausalLM",
    DEFAULTS | {"rms_norm_eps": 1e-5},
    (*llama.DECODER, *llama.ATTENTION_BIAS),
    [LATER_NAMES],
    LATER_NORMS,
)


class OneBase(Rule):
    """Given only the top-level `rope_theta`, transformers 4 takes it for all layers, and 5 for the full ones alone."""

    def read(self, fields: Fields, draft: Draft) -> None:
        local = fields.section("rope_parameters").section(SLIDING).raw("rope_theta")
        if local is None and (theta := fields.get("rope_theta", number)) != OLMO3_THETA:
            draft.warn_of_transformers(
                f"The rope_theta of {fields.origin}, {theta:g}, is used in all layers, as in transformers 4. "
                f"transformers 5 would take {OLMO3_THETA:g} in those with a window."
            )


OLMO3 = Family(
    "olmo3",
    "Olmo3ForCausalLM",
    {**OLMO2.defaults, "rope_theta": OLMO3_THETA, "sliding_window": 4096},
    (
        *llama.ALL_BUT_ROPE,
        *llama.ATTENTION_BIAS,
        TwoRopes(Window(all_but_every(4)), "rope_theta"),
        OneBase(),
    ),
    [LATER_NAMES],
    LATER_NORMS,
)
