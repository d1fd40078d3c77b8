"""Granite: a Llama with four multipliers, dense or with experts. Granite 4 may have Mamba 2 for attention."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.attention import Attention
from ..canonical.parts.experts import Experts
from ..canonical.parts.mamba2 import Mamba2
from ..canonical.parts.mlp import Mlp
from ..canonical.parts.rope import Rope
from ..common.errors import UnsupportedError
from ..common.fields import Fields, count, integer, text
from . import llama
from .base.family import Family
from .naming import Naming
from .naming.steps import DepthwiseConv
from .rules import FULL, LINEAR, SILU, Activation, Draft, ExpertLayers, Key, OnlyWith, Rule, flag, layer_types, positive
from .rules.mamba import TimeStepLimit, mamba_modules


class Multipliers:
    def read(self, fields: Fields, draft: Draft) -> None:
        draft["embedding.scale"] = fields.get("embedding_multiplier", positive)
        draft["attention.scale"] = fields.get("attention_multiplier", positive)
        draft["wiring.scale"] = fields.get("residual_multiplier", positive)
        draft["head.scale"] = 1 / fields.get("logits_scaling", positive)

    def write(self, config: Config) -> Mapping[str, Any]:
        return {
            "embedding_multiplier": config.embedding.scale,
            "attention_multiplier": config.first(Attention).score_scale,
            "residual_multiplier": config.wiring.scale,
            "logits_scaling": float(f"{1 / config.head.scale:.12g}"),
        }


class Mixers:
    """Which layers have Mamba 2, and whether the others have rope."""

    def read(self, fields: Fields, draft: Draft) -> None:
        types = layer_types(fields, draft["layers"], LINEAR, FULL) or [LINEAR] * draft["layers"]
        draft["mixer"] = lambda layer: Mamba2 if types[layer] == LINEAR else Attention
        if fields.get("position_embedding_type", text, None) != "rope":
            draft["attention.rope"] = None

    def write(self, config: Config) -> Mapping[str, Any]:
        return {
            "layer_types": ["mamba" if layer.find(Mamba2) else "attention" for layer in config.layers],
            "position_embedding_type": "rope" if config.find(Rope) else "nope",
        }


class MambaHeads:
    """The heads share out a whole multiple of the hidden size. transformers checks that even without Mamba layers."""

    def read(self, fields: Fields, draft: Draft) -> None:
        draft["mamba.heads"] = heads = fields.get("mamba_n_heads", count)
        size = fields.get("mamba_expand", count) * draft["hidden_size"] // heads
        draft["mamba.head_dim"] = size if fields.raw("mamba_d_head") == "auto" else fields.get("mamba_d_head", count)

    def write(self, config: Config) -> Mapping[str, Any]:
        mamba = config.find(Mamba2)
        heads, width = (mamba.heads, mamba.width) if mamba else (1, config.hidden_size)
        if width % config.hidden_size:
            raise UnsupportedError("Its Mamba layers must be a whole multiple of the hidden size wide.")
        return {"mamba_n_heads": heads, "mamba_d_head": width // heads, "mamba_expand": width // config.hidden_size}


class SharedMlp:
    """Every layer has the shared MLP, and may have experts beside it."""

    def read(self, fields: Fields, draft: Draft) -> None:
        draft["experts.expert.width"] = draft["mlp.width"]
        draft["mlp.width"] = draft["experts.shared.width"] = fields.get("shared_intermediate_size", count)
        draft["experts.count"] = fields.get("num_local_experts", integer)
        draft["experts.active"] = fields.get("num_experts_per_tok", integer)

    def write(self, config: Config) -> Mapping[str, Any]:
        experts = config.find(Experts)
        return {
            "shared_intermediate_size": ((experts and experts.shared) or config.first(Mlp)).width,
            "num_local_experts": experts.count if experts else 0,
            "num_experts_per_tok": experts.active if experts else 0,
        }


class OptionalSharedExpert:
    """A width of 0 is none."""

    def read(self, fields: Fields, draft: Draft) -> None:
        draft["experts.shared.width"] = fields.get("shared_intermediate_size", integer, 0) or None

    def write(self, config: Config) -> Mapping[str, Any]:
        shared = config.first(Experts).shared
        return {"shared_intermediate_size": shared.width if shared else 0}


RULES: tuple[Rule, ...] = (*llama.DECODER, *llama.ATTENTION_BIAS, Multipliers())
MAMBA: tuple[Rule, ...] = (
    Key("mamba_d_state", "mamba.state_size"),
    Key("mamba_n_groups", "mamba.groups"),
    Key("mamba_n_groups", "mamba.norm_groups"),
    Key("mamba_d_conv", "mamba.conv_width"),
    *flag("mamba_conv_bias", "mamba.conv_bias", null=False),
    *flag("mamba_proj_bias", "mamba.bias"),
    TimeStepLimit(),
)
DEFAULTS = llama.DEFAULTS | dict.fromkeys(
    ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"), 1.0
)
EXPERT_DEFAULTS = DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}


def expert_names(router: str, gate_and_up: str, down: str) -> Naming:
    names = {"router": router, "experts.gate": gate_and_up, "experts.up": gate_and_up, "experts.down": down}
    return llama.NAMES.having({f"mlp.{module}": f"block_sparse_moe.{name}" for module, name in names.items()})


EXPERT_NAMES = [
    expert_names("router.layer", "input_linear.weight", "output_linear.weight"),
    expert_names("router", "experts.gate_up_proj", "experts.down_proj"),
    llama.NAMES.having(  # Quantised experts are a module for each matrix.
        {"mlp.router": "block_sparse_moe.router.layer", **llama.expert_modules("block_sparse_moe.experts")}
    ),
]
SHARED_MLP = {
    f"{stem}.{module}": f"shared_mlp.{name}_linear"
    for stem in ("mlp", "mlp.shared")
    for module, name in (("gate", "input"), ("up", "input"), ("down", "output"))
}
HYBRID_MODULES = SHARED_MLP | mamba_modules("mamba") | {"mamba_norm": "input_layernorm"}

GRANITE = Family("granite", "GraniteForCausalLM", DEFAULTS, (*RULES, *flag("mlp_bias", "mlp.bias")), [llama.NAMES])

GRANITE_MOE = Family(
    "granitemoe", "GraniteMoeForCausalLM", EXPERT_DEFAULTS, (*RULES, ExpertLayers(("num_local_experts",))), EXPERT_NAMES
)

GRANITE_MOE_SHARED = Family(
    "granitemoeshared",
    "GraniteMoeSharedForCausalLM",
    EXPERT_DEFAULTS,
    (*GRANITE_MOE.rules, OptionalSharedExpert()),
    [names.having(SHARED_MLP) for names in EXPERT_NAMES],
)

GRANITE4 = Family(
    "granitemoehybrid",
    "GraniteMoeHybridForCausalLM",
    EXPERT_DEFAULTS
    | {"shared_intermediate_size": 1024, "mamba_n_heads": 128, "mamba_d_head": "auto", "mamba_expand": 2}
    | {"mamba_d_state": 256, "mamba_n_groups": 1, "mamba_d_conv": 4, "mamba_conv_bias": True},
    (
        *RULES,
        Activation("hidden_act", SILU),  # It is that of the Mamba layers too.
        Mixers(),
        MambaHeads(),
        OnlyWith(Mamba2, MAMBA),
        SharedMlp(),
    ),
    [names.having(HYBRID_MODULES, DepthwiseConv("mamba.conv")) for names in EXPERT_NAMES],
    harmless=["mamba_chunk_size"],
    synonyms={"layers_block_type": "layer_types"},
)
