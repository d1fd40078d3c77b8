"""Llama 1 to 3, and the parts of it that most other families share."""

from __future__ import annotations

from .base.family import Family
from .naming import Naming
from .rules import Activation, Key, Rule, WholeHeads, epsilon, flag, sizes
from .rules.rope import Rotary

SIZES = sizes("hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")
HEADS = (
    Key("num_key_value_heads", "attention.kv_heads", optional=True),
    Key("head_dim", "attention.head_dim", optional=True),
)
SHAPES = (*SIZES, Key("intermediate_size", "mlp.width"), *HEADS)
RMS_NORM = epsilon("rms_norm_eps")
ALL_BUT_ROPE: tuple[Rule, ...] = (*SHAPES, RMS_NORM, Activation("hidden_act"))
DECODER: tuple[Rule, ...] = (*ALL_BUT_ROPE, Rotary())
ATTENTION_BIAS = flag("attention_bias", "attention.qkv_bias", "attention.out_bias")

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "hidden_act": "silu",
}

NAMES = Naming(
    {
        "embed": "embed_tokens",
        "attn_norm": "input_layernorm",
        "attn.q": "self_attn.q_proj",
        "attn.k": "self_attn.k_proj",
        "attn.v": "self_attn.v_proj",
        "attn.q_norm": "self_attn.q_norm",
        "attn.k_norm": "self_attn.k_norm",
        "attn.o": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.gate": "mlp.gate_proj",
        "mlp.up": "mlp.up_proj",
        "mlp.down": "mlp.down_proj",
        "final_norm": "norm",
        "head": "lm_head",
    }
)
STACKED_EXPERTS = NAMES.having(
    {
        "mlp.router": "mlp.gate",
        "mlp.experts.gate": "mlp.experts.gate_up_proj",
        "mlp.experts.up": "mlp.experts.gate_up_proj",
        "mlp.experts.down": "mlp.experts.down_proj",
    }
)
"""How transformers 5 holds the experts of every family in memory, and how trainers therefore save them."""


def expert_modules(stem: str) -> dict[str, str]:
    return {f"mlp.experts.{name}": f"{stem}.{{expert}}.{name}_proj" for name in ("gate", "up", "down")}


SEPARATE_EXPERTS = STACKED_EXPERTS.having(expert_modules("mlp.experts"))
"""How most families publish them."""


def shared_expert(stem: str) -> dict[str, str]:
    return {f"mlp.shared.{name}": f"{stem}.{name}_proj" for name in ("gate", "up", "down")}


QK_LAYERNORMS = {f"attn.{name}_norm": f"self_attn.{name}_layernorm" for name in "qk"}
FUSED_MLP = dict.fromkeys(("mlp.gate", "mlp.up"), "mlp.gate_up_proj")
VISION_TOWER = r"(model\.)?(vision_tower|multi_modal_projector)\."
"""What LLaVA, and the wrappers that follow it, have beside the language model."""

LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    DEFAULTS,
    (*DECODER, *ATTENTION_BIAS, *flag("mlp_bias", "mlp.bias"), WholeHeads()),
    [NAMES],
)
