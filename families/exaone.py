"""EXAONE 4: norms after each sublayer, and, if it has windows at all, rope only in the layers with one.

K-EXAONE has that attention in Llama's layer, and DeepSeek V3's experts.
"""

from __future__ import annotations

from dataclasses import replace

from ..common.fields import Fields
from . import deepseek, llama, olmo
from .base.family import Family
from .rules import MlpLayerTypes, SharedExperts, Window, all_but_every, dense_first, grouped_sigmoid_routing
from .rules.rope_by_layer import RopeInWindowsOnly


def pattern(fields: Fields, layer: int) -> bool:
    """`sliding_window_pattern` is a period, or a letter for each layer of one: L for local and G for global."""
    letters = fields.raw("sliding_window_pattern")
    if isinstance(letters, str) and set(letters) == {"L", "G"}:
        return letters[layer % len(letters)] == "L"
    return all_but_every(4, "sliding_window_pattern")(fields, layer)


EXAONE4 = Family(
    "exaone4",
    "Exaone4ForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 102400, "intermediate_size": 16384, "num_key_value_heads": 32}
    | {"rms_norm_eps": 1e-5, "sliding_window": 4096},
    (*llama.DECODER, RopeInWindowsOnly(Window(pattern), everywhere_without_window=True)),
    [olmo.LATER_NAMES],
    olmo.LATER_NORMS | {"attention.qk_norm_span": "head"},
)

PUBLISHED = [names.having({"mlp.selection.bias": "mlp.e_score_correction_bias"}) for names in deepseek.EXPERT_NAMES]

EXAONE_MOE = Family(
    "exaone_moe",
    "ExaoneMoeForCausalLM",
    {**EXAONE4.defaults, "first_k_dense_replace": 1}
    | {"num_experts": 64, "num_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 1024}
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5, "norm_topk_prob": True},
    (
        *EXAONE4.rules,
        grouped_sigmoid_routing(count="num_experts"),
        SharedExperts("num_shared_experts"),
        MlpLayerTypes(dense_first),
    ),
    [replace(names, left_out=r"mtp\.") for names in (*PUBLISHED, *deepseek.EXPERT_NAMES)],
    {"attention.qk_norm": True},
    aliases=["ExaoneMoEForCausalLM"],
)
