"""DeepSeek V2, V3 and R1, and Kimi K2 to K2.7: latent attention, and experts after the first few layers."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.experts import Experts
from ..canonical.parts.latent_attention import LatentAttention
from ..canonical.parts.rope import YarnScaling, yarn_magnitude
from ..common.errors import UnsupportedError
from ..common.fields import Fields, count, number
from . import llama
from .base.family import Family
from .base.wrapper import BESIDE, WITHIN, Wrapper
from .naming import Naming
from .naming.steps import InterleaveRope
from .rules import (
    Activation,
    DenseLayersFirst,
    Draft,
    ExpertLayers,
    Key,
    Requires,
    Rotary,
    Rule,
    SharedExperts,
    flag,
    grouped_sigmoid_routing,
    sizes,
)
from .rules.keys import one_of
from .rules.rope import rope_sections, scaling_section


class LatentRope:
    """YaRN's `mscale_all_dim` scales the scores of all channels, and `mscale` those of the rotary ones."""

    def read(self, fields: Fields, draft: Draft) -> None:
        sections = rope_sections(fields)
        rope = Rotary().rope(fields, sections, "rope_theta", draft, fields.get("qk_rope_head_dim", count))
        draft["latent.rope"] = rope
        weight = scaling_section(sections).get("mscale_all_dim", number, 0)
        if weight and isinstance(rope.scaling, YarnScaling):
            head_dim = draft["latent.plain_dim"] + rope.dims
            draft["latent.scale"] = head_dim**-0.5 * yarn_magnitude(rope.scaling.factor, weight) ** 2

    def write(self, config: Config) -> Mapping[str, Any]:
        latent = config.first(LatentAttention)
        rope, scaling = latent.rope, latent.rope.scaling
        values = Rotary().keys(rope, rope.dims, config.context)
        if latent.scale and isinstance(scaling, YarnScaling) and scaling.factor > 1:
            on_all = math.sqrt(latent.scale * latent.head_dim**0.5)
            magnitudes = {"mscale": scaling.magnitude * on_all, "mscale_all_dim": on_all}
            unit = yarn_magnitude(scaling.factor) - 1
            for section in (values["rope_scaling"], values["rope_parameters"]):
                section.pop("attention_factor", None)
                section |= {"type": "yarn"}  # DeepSeek's own code knows no other spelling.
                section |= {key: round((magnitude - 1) / unit, 9) for key, magnitude in magnitudes.items()}
        return {"qk_rope_head_dim": rope.dims, **values}


class OneKeyForEachHead:
    def read(self, fields: Fields, draft: Draft) -> None:
        heads = draft["latent.heads"]
        if fields.get("num_key_value_heads", count, heads) != heads:
            raise UnsupportedError(
                f"{fields.origin}: latent attention has as many kv heads as heads. "
                f"Add --set num_key_value_heads={heads}."
            )

    def write(self, config: Config) -> Mapping[str, Any]:
        return {"num_key_value_heads": config.first(LatentAttention).heads}


class GreedyRouting:
    """V2 picks the best experts of all, or of those groups that have the best."""

    PLAIN, GROUPED = "greedy", "group_limited_greedy"

    def read(self, fields: Fields, draft: Draft) -> None:
        method = one_of(fields, "topk_method", (self.PLAIN, self.GROUPED))
        if method == self.GROUPED and (groups := fields.get("n_group", count)) > 1:
            draft["experts.router.groups"], draft["experts.router.group_score"] = groups, "best"
            draft["experts.router.active_groups"] = fields.get("topk_group", count)

    def write(self, config: Config) -> Mapping[str, Any]:
        router = config.first(Experts).router
        method = self.GROUPED if router.groups > 1 else self.PLAIN
        return {"topk_method": method, "n_group": router.groups, "topk_group": router.active_groups}


def without_drafting_layer(naming: Naming, config: Config, count: int = 1) -> Naming:
    """Multi-token prediction is stored as `count` layers after the last. Any further one means a wrong layer count."""
    drafting = (naming.base + naming.layer.format(len(config.layers) + index) for index in range(count))
    return replace(naming, left_out="|".join(filter(None, (naming.left_out, *map(re.escape, drafting)))))


DECODER: tuple[Rule, ...] = (
    *sizes("hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings", group="latent"),
    OneKeyForEachHead(),
    Key("kv_lora_rank", "latent.kv_rank"),
    Key("q_lora_rank", "latent.q_rank", optional=True),
    Key("qk_nope_head_dim", "latent.plain_dim"),
    Key("v_head_dim", "latent.value_dim"),
    *flag("attention_bias", "latent.bias"),
    LatentRope(),
    llama.RMS_NORM,
    Key("intermediate_size", "mlp.width"),
    Activation("hidden_act"),
    Requires("moe_layer_freq", 1),
)
MODULES = {
    "attn.q_down": "self_attn.q_a_proj",
    "attn.q_latent_norm": "self_attn.q_a_layernorm",
    "attn.q_up": "self_attn.q_b_proj",
    "attn.kv_down": "self_attn.kv_a_proj_with_mqa",
    "attn.kv_latent_norm": "self_attn.kv_a_layernorm",
    "attn.kv_up": "self_attn.kv_b_proj",
}
EXPERT_NAMES = [
    names.having({"mlp.selection.bias": "mlp.gate.e_score_correction_bias"} | llama.shared_expert("mlp.shared_experts"))
    for names in (llama.SEPARATE_EXPERTS, llama.STACKED_EXPERTS)
]
NAMES = [names.having(MODULES, InterleaveRope()) for names in EXPERT_NAMES]
LATENT_DEFAULTS = llama.DEFAULTS | {"kv_lora_rank": 512, "q_lora_rank": 1536}
LATENT_DEFAULTS |= {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
FIXED = {"mixer": LatentAttention, "latent.norm.eps": 1e-6}  # whatever rms_norm_eps says
DEEPSEEK_V2 = Family(
    "deepseek_v2",
    "DeepseekV2ForCausalLM",
    LATENT_DEFAULTS
    | {"vocab_size": 102400, "n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1407}
    | {"routed_scaling_factor": 1.0, "topk_method": "greedy", "first_k_dense_replace": 0},
    (
        *DECODER,
        *flag("mlp_bias", "mlp.bias"),
        ExpertLayers(("n_routed_experts",)),
        Key("moe_intermediate_size", "experts.expert.width"),
        Key("routed_scaling_factor", "experts.router.scale", number),
        GreedyRouting(),
        Requires("scoring_func", "softmax"),
        Requires("norm_topk_prob", False, written=True),  # transformers ignores it, and DeepSeek's code does not.
        SharedExperts(),
        DenseLayersFirst(),
    ),
    NAMES,
    FIXED | {"experts.router.renormalize": False, "experts.expert.bias": False},
    ships_code=True,
    harmless=["head_dim"],  # transformers overwrites it
    synonyms={"num_experts": "n_routed_experts"},
)

V3_NAMES = [replace(names, adapt=without_drafting_layer) for names in (*NAMES, replace(NAMES[0], layer="blocks.{}."))]
"""transformers saves Kimi K2.5's layers under the last."""
KIMI_TOWER = r"(model\.)?(vision_tower|mm_projector)\."
KIMI_WITH_VISION = Wrapper("kimi_k25", "KimiK25ForConditionalGeneration", (BESIDE, WITHIN), KIMI_TOWER, tied=True)
DEEPSEEK_V3 = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    LATENT_DEFAULTS
    | {"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61}
    | {"num_attention_heads": 128, "num_key_value_heads": 128, "max_position_embeddings": 4096}
    | {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
    | {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
    | {"first_k_dense_replace": 3},
    (*DECODER, Requires("rope_interleave", True), grouped_sigmoid_routing(SharedExperts()), DenseLayersFirst()),
    KIMI_WITH_VISION.with_wrapped(*V3_NAMES),
    FIXED,
    aliases=["kimi_k2"],
    ships_code=True,
    harmless=["num_mtp_layers"],
    synonyms={"num_local_experts": "n_routed_experts"},
    wrapper=KIMI_WITH_VISION,
)
