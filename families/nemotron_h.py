"""Nemotron-H and Nemotron 3: each layer is one of Mamba 2, attention without rope, an MLP, or experts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.attention import Attention
from ..canonical.parts.base import Op
from ..canonical.parts.experts import Experts
from ..canonical.parts.mamba2 import Mamba2
from ..canonical.parts.mlp import Mlp
from ..common import limits
from ..common.errors import InputError
from ..common.fields import Fields, count, list_of, text
from . import llama
from .base.family import Family
from .naming import Naming
from .naming.steps import DepthwiseConv
from .portable import NEMOTRON_LETTERS
from .rules import Activation, Draft, Key, Requires, epsilon, flag, grouped_sigmoid_routing
from .rules.mamba import TimeStepLimit, mamba_modules

LETTERS: dict[str, type[Op]] = {"M": Mamba2, "*": Attention, "-": Mlp, "E": Experts}
OTHER_SPELLINGS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
    "layer_types": "layers_block_type",
    "num_local_experts": "n_routed_experts",
}


class LayerPattern:
    """NVIDIA's configs have a letter for each layer, and those of transformers 5 a word."""

    def read(self, fields: Fields, draft: Draft) -> None:
        words = fields.get("layers_block_type", list_of(text), None)
        pattern = fields.get("hybrid_override_pattern", text, "ME*-")
        letters = list(pattern) if words is None else [NEMOTRON_LETTERS.get(word, word) for word in words]
        limits.within(f"The layer count of {fields.origin}", len(letters), limits.LAYERS)
        if unknown := [letter for letter in letters if letter not in LETTERS]:
            raise InputError(f"{fields.origin} has a layer of the unknown kind {unknown[0]!r}. Correct it with --set.")
        if not letters:
            raise InputError(f"{fields.origin} lists no layers. Correct its hybrid_override_pattern with --set.")
        draft["layers"] = len(letters)
        draft["ops"] = lambda layer: (LETTERS[letters[layer]],)

    def write(self, config: Config) -> Mapping[str, Any]:
        letter_of = {kind: letter for letter, kind in LETTERS.items()}
        pattern = "".join(letter_of.get(type(layer.ops[0]), "?") for layer in config.layers)
        return {"num_hidden_layers": len(pattern), "hybrid_override_pattern": pattern}


class LatentExperts:
    """It follows the key for the MLP's biases, which the two projections have too."""

    def read(self, fields: Fields, draft: Draft) -> None:
        draft["experts.latent"] = size = fields.get("moe_latent_size", count, None)
        draft["experts.latent_bias"] = bool(size and draft["mlp.bias"])

    def write(self, config: Config) -> Mapping[str, Any]:
        return {"moe_latent_size": config.first(Experts).latent}


NAMES = Naming(
    {
        "embed": "embeddings",
        **dict.fromkeys(("mamba_norm", "attn_norm", "mlp_norm"), "norm"),
        **mamba_modules("mixer"),
        **{f"attn.{name}": f"mixer.{name}_proj" for name in "qkvo"},
        "mlp.router": "mixer.gate",
        "mlp.selection.bias": "mixer.gate.e_score_correction_bias",
        **{f"mlp.{name}": f"mixer.{name}_proj" for name in ("up", "down")},
        **{f"mlp.experts.{name}": f"mixer.experts.{{expert}}.{name}_proj" for name in ("up", "down")},
        **{f"mlp.shared.{name}": f"mixer.shared_experts.{name}_proj" for name in ("up", "down")},
        "mlp.to_latent": "mixer.fc1_latent_proj",
        "mlp.from_latent": "mixer.fc2_latent_proj",
        "final_norm": "norm_f",
        "head": "lm_head",
    },
    base="backbone.",
    steps=[DepthwiseConv("mamba.conv")],
    left_out=r"mtp\.",
)
STACKED_EXPERTS = {f"mlp.experts.{name}": f"mixer.experts.{name}_proj" for name in ("up", "down")}

NEMOTRON_H = Family(
    "nemotron_h",
    "NemotronHForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 131072, "intermediate_size": 21504, "num_key_value_heads": 8, "head_dim": 128}
    | {"max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5, "mlp_hidden_act": "relu2"}
    | {"mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4}
    | {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "norm_topk_prob": True}
    | {"moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688, "routed_scaling_factor": 1.0}
    | {"use_conv_bias": True},
    (
        *llama.SHAPES,
        LayerPattern(),
        epsilon("layer_norm_epsilon"),
        Activation("mlp_hidden_act"),
        *flag("mlp_bias", "mlp.bias"),
        Key("mamba_num_heads", "mamba.heads"),
        Key("mamba_head_dim", "mamba.head_dim"),
        Key("ssm_state_size", "mamba.state_size"),
        Key("n_groups", "mamba.groups"),
        Key("n_groups", "mamba.norm_groups"),
        Key("conv_kernel", "mamba.conv_width"),
        *flag("use_conv_bias", "mamba.conv_bias", null=False),
        *flag("use_bias", "mamba.bias"),
        TimeStepLimit(),
        Requires("mamba_hidden_act", "silu"),
        # transformers ignores these two, and NVIDIA's own code does not.
        Requires("attention_bias", False),
        Requires("sliding_window", None),
        grouped_sigmoid_routing(Key("moe_shared_expert_intermediate_size", "experts.shared.width"), LatentExperts()),
    ),
    [NAMES, replace(NAMES, base="model."), replace(NAMES.having(STACKED_EXPERTS), base="model.")],
    {"mlp.gated": False, "experts.expert.bias": False},
    synonyms=OTHER_SPELLINGS,
    ships_code=True,
    harmless=(
        *("num_logits_to_keep", "use_mamba_kernels", "chunk_size", "mamba_ssm_cache_dtype", "residual_in_fp32"),
        *("time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual"),  # for initialising
        *("expand", "mamba_proj_bias", "n_shared_experts", "moe_shared_expert_overlap"),  # never read
        *("num_nextn_predict_layers", "mtp_layers_block_type"),
    ),
)
