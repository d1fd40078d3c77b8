"""GPT-NeoX and Pythia, and Persimmon, which has their fused q, k and v."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..canonical.config import Config
from ..common.fields import Fields, number
from . import llama
from .base.family import Family
from .naming import QKV, Naming
from .naming.steps import InterleaveHeads
from .rules import (
    ALL_BIASES,
    LAYER_NORM_AND_NO_GATE,
    Activation,
    Draft,
    Key,
    Rotary,
    Rule,
    Switch,
    WholeHeads,
    epsilon,
    flag,
)
from .rules.rope import NEOX_KEYS, rope_sections, scaling_section
from .rules.rope_scaling import SHARE


class NeoxRope(Rotary):
    """This family has top-level keys of its own for rope, and transformers 5 ignores the usual ones."""

    def read(self, fields: Fields, draft: Draft) -> None:
        super().read(fields, draft)
        section = scaling_section(rope_sections(fields))
        for own, usual in NEOX_KEYS.items():
            is_alone = fields.raw(own) is None and section.raw(usual) is None
            if is_alone and (value := fields.get(usual, number)) != GPT_NEOX.defaults[usual]:
                draft.warn_of_transformers(
                    f"{fields.origin} gives a {usual} of {value:g}, which is used, as in transformers 4. "
                    f"For transformers 5 to use it too, add --set {own}={value}."
                )

    def write(self, config: Config) -> Mapping[str, Any]:
        values = super().write(config)
        return {**values, **{key: values[usual] for key, usual in NEOX_KEYS.items()}}


RULES: tuple[Rule, ...] = (
    *llama.SIZES,
    Key("intermediate_size", "mlp.width"),
    epsilon("layer_norm_eps"),
    Activation("hidden_act"),
    WholeHeads(),
)
DEFAULTS = llama.DEFAULTS | {"num_attention_heads": 64, "layer_norm_eps": 1e-5}


def fused_layer(attention: str) -> Naming:
    """Megatron's names within a layer, which several families keep, each with its own name for attention."""
    modules = dict.fromkeys(QKV, f"{attention}.query_key_value") | {"attn.o": f"{attention}.dense"}
    modules |= {"mlp.up": "mlp.dense_h_to_4h", "mlp.down": "mlp.dense_4h_to_h"}
    return llama.NAMES.having(modules, InterleaveHeads())


NAMES = replace(
    fused_layer("attention").having({"embed": "embed_in", "final_norm": "final_layer_norm"}),
    base="gpt_neox.",
    buffers=r"attention\.(masked_)?bias|rotary_emb\.\w+",
)

GPT_NEOX = Family(
    "gpt_neox",
    "GPTNeoXForCausalLM",
    DEFAULTS
    | {"vocab_size": 50432, "hidden_size": 6144, "intermediate_size": 24576, "num_hidden_layers": 44}
    | {"hidden_act": "gelu", SHARE: 0.25, "use_parallel_residual": True, "attention_bias": True},
    (
        *RULES,
        *llama.ATTENTION_BIAS,
        NeoxRope(partial=True),
        Switch("use_parallel_residual", {"wiring.placement": "parallel-own-norms"}),
    ),
    [NAMES.having({"head": "embed_out"}), NAMES],
    LAYER_NORM_AND_NO_GATE | {"mlp.bias": True},
    harmless=("classifier_dropout", "is_decoder"),
    synonyms=NEOX_KEYS,
)

PERSIMMON = Family(
    "persimmon",
    "PersimmonForCausalLM",
    DEFAULTS
    | {"vocab_size": 262144, "intermediate_size": 16384, "num_hidden_layers": 36, "max_position_embeddings": 16384}
    | {"hidden_act": "relu2", SHARE: 0.5, "qk_layernorm": True},
    (*RULES, Rotary(partial=True), *flag("qk_layernorm", "attention.qk_norm")),
    [fused_layer("self_attn").having(llama.QK_LAYERNORMS | {"final_norm": "final_layernorm"})],
    LAYER_NORM_AND_NO_GATE | ALL_BIASES,
)
