"""Qwen3-Next and Qwen 3.5: Gated DeltaNet in three layers of four, and gated attention in the others."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.attention import Attention
from ..canonical.parts.delta_net import DeltaNet
from ..canonical.parts.experts import Experts
from ..common.fields import Fields
from . import llama, qwen
from .base.family import Family
from .base.wrapper import WITHIN, Wrapper
from .naming import Naming
from .naming.steps import DepthwiseConv, InterleaveHeads
from .rules import (
    FULL,
    LINEAR,
    SILU,
    Activation,
    Draft,
    Key,
    OnlyWith,
    Requires,
    Rotary,
    Rule,
    SparseLayers,
    all_but_every,
    layer_types,
)
from .rules.rope_scaling import SHARE


@dataclass(frozen=True)
class Mixers:
    attention: tuple[str, ...] = (FULL,)
    """The words of `layer_types` for a layer with attention. The first is the one written."""

    def read(self, fields: Fields, draft: Draft) -> None:
        is_linear, layers = all_but_every(4, "full_attention_interval"), draft["layers"]
        types = layer_types(fields, layers, LINEAR, *self.attention) or [
            LINEAR if is_linear(fields, i) else FULL for i in range(layers)
        ]
        draft["mixer"] = lambda layer: DeltaNet if types[layer] == LINEAR else Attention

    def write(self, config: Config) -> Mapping[str, Any]:
        return {"layer_types": [LINEAR if layer.find(DeltaNet) else self.attention[0] for layer in config.layers]}


DELTA_NET: tuple[Rule, ...] = (
    Key("linear_num_key_heads", "delta.key_heads"),
    Key("linear_num_value_heads", "delta.value_heads"),
    Key("linear_key_head_dim", "delta.key_dim"),
    Key("linear_value_head_dim", "delta.value_dim"),
    Key("linear_conv_kernel_dim", "delta.conv_width"),
)
LAYERS: tuple[Rule, ...] = (
    *llama.SIZES,
    *llama.HEADS,
    llama.RMS_NORM,
    Activation("hidden_act", SILU),  # It is that of the convolution too.
    Rotary(partial=True, harmless=("mrope_section", "mrope_interleaved")),  # Text has one position on all three axes.
    *llama.ATTENTION_BIAS,
    OnlyWith(DeltaNet, DELTA_NET),
)
RULES: tuple[Rule, ...] = (
    *LAYERS,
    Mixers(),
    # transformers ignores these two, and other engines do not.
    Requires("attn_output_gate", True),
    Requires("output_gate_type", "swish", also=["silu"]),
)
DENSE_WIDTH = Key("intermediate_size", "mlp.width")
DEFAULTS = (
    llama.DEFAULTS
    | {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256}
    | {"max_position_embeddings": 32768, SHARE: 0.25, "linear_conv_kernel_dim": 4}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
)
FIXED = {"norm.offset": True, "delta.norm.offset": False, "attention.qk_norm": True, "attention.gated": True}
FIXED |= {"experts.shared_gate": True}
MODULES = qwen.GATED_SHARED_EXPERT | {
    "attn.gate": "self_attn.q_proj",
    "delta_norm": "input_layernorm",
    "delta.step.bias": "linear_attn.dt_bias",
    "delta.decay.weight": "linear_attn.A_log",
    "delta.conv": "linear_attn.conv1d",
    "delta.gated_norm": "linear_attn.norm",
    "delta.out": "linear_attn.out_proj",
}


def names(experts: Naming, interleaving: InterleaveHeads, **fused: str) -> Naming:
    """`fused` gives, for the ending of each of DeltaNet's input projections, the modules that it holds."""
    held = ((module, ending) for ending, modules in fused.items() for module in modules.split())
    projections = {f"delta.{module}": f"linear_attn.in_proj_{ending}" for module, ending in held}
    naming = experts.having(MODULES | projections, interleaving, DepthwiseConv("delta.conv"))
    return replace(naming, left_out=r"mtp\.")


def qwen3_5_names(experts: Naming) -> Naming:
    return names(experts, InterleaveHeads("attn.q"), qkv="q k v", z="gate", b="beta", a="step")


QWEN3_NEXT = Family(
    "qwen3_next",
    "Qwen3NextForCausalLM",
    DEFAULTS
    | {"vocab_size": 151936, "intermediate_size": 5632, "num_hidden_layers": 48}
    | {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True, "decoder_sparse_step": 1},
    (*RULES, DENSE_WIDTH, qwen.EXPERTS, SparseLayers(), OnlyWith(Experts, [qwen.SHARED_WIDTH])),
    [
        names(experts, InterleaveHeads(), qkvz="q k v gate", ba="beta step")
        for experts in (llama.SEPARATE_EXPERTS, llama.STACKED_EXPERTS)
    ],
    FIXED,
)

WITH_VISION = Wrapper("qwen3_5", "Qwen3_5ForConditionalGeneration", [WITHIN], r"(model\.)?visual\.")
QWEN3_5 = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    DEFAULTS | {"vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 4},
    (*RULES, DENSE_WIDTH),
    WITH_VISION.with_wrapped(qwen3_5_names(llama.NAMES)),
    FIXED,
    wrapper=WITH_VISION,
)

MOE_WITH_VISION = replace(WITH_VISION, model_type="qwen3_5_moe", architecture="Qwen3_5MoeForConditionalGeneration")
QWEN3_5_MOE = Family(
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    DEFAULTS | {"vocab_size": 248320, "num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8},
    (
        *RULES,
        qwen.EXPERTS,
        Key("moe_intermediate_size", "experts.expert.width"),
        qwen.SHARED_WIDTH,
        Requires("mlp_only_layers", []),
        Requires("norm_topk_prob", True),
    ),
    MOE_WITH_VISION.with_wrapped(*map(qwen3_5_names, (llama.STACKED_EXPERTS, llama.SEPARATE_EXPERTS))),
    FIXED,
    wrapper=MOE_WITH_VISION,
)
