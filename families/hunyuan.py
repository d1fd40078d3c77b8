"""Hunyuan, dense and with experts. It normalises q and k after rope."""

from __future__ import annotations

from ..canonical.parts.rope import Rope
from ..common.fields import Fields
from . import llama
from .base.family import Family
from .rules import Draft, ExpertLayers, Key, Requires, Rotary, Rule, Written, changed, positive
from .rules.rope import rope_sections, scaling_section


class RopeWithAlpha(Rotary):
    """Dynamic scaling with an `alpha` is not dynamic: it only raises the base."""

    def read(self, fields: Fields, draft: Draft) -> None:
        section = scaling_section(rope_sections(fields))
        if "dynamic" not in (section.raw("rope_type"), section.raw("type")) or not section.raw("alpha"):
            return super().read(fields, draft)
        theta, dims = section.get("rope_theta", positive, fields.get("rope_theta", positive)), draft.head_dim
        draft["attention.rope"] = Rope(theta * section.get("alpha", positive) ** (dims / max(1, dims - 2)), dims)


def without_lists(fields: Fields) -> Fields:
    """Published configs repeat these numbers for each layer."""
    listed = {key: value for key in ("moe_topk", "num_experts") if isinstance(value := fields.raw(key), list) and value}
    return changed(fields, {key: each[0] for key, each in listed.items() if each.count(each[0]) == len(each)})


DEFAULTS = llama.DEFAULTS | {"vocab_size": 290943, "rms_norm_eps": 1e-5}
RULES: tuple[Rule, ...] = (
    *llama.ALL_BUT_ROPE,
    RopeWithAlpha(kinds={kind: kind for kind in ("default", "linear", "dynamic")}),
    *llama.ATTENTION_BIAS,
    Requires("use_cla", False),
    Written("use_qk_norm", True),
)
SHARED_EXPERT: tuple[Rule, ...] = (
    Key("intermediate_size", "experts.shared.width"),  # All experts are equally wide.
    Written("use_mixed_mlp_moe", True),
    Written("num_shared_expert", 1),
)
NORMS = {"attn.q_norm": "self_attn.query_layernorm", "attn.k_norm": "self_attn.key_layernorm"}
EXPERT_MODULES = NORMS | {"mlp.router": "mlp.gate.wg"} | llama.shared_expert("mlp.shared_mlp")
FIXED = {"attention.qk_norm": True, "attention.qk_norm_after_rope": True}

HUNYUAN = Family(
    "hunyuan_v1_dense",
    "HunYuanDenseV1ForCausalLM",
    DEFAULTS,
    RULES,
    [llama.NAMES.having(NORMS)],
    FIXED,
    ships_code=True,
    harmless=["eod_token_id"],
)

HUNYUAN_MOE = Family(
    "hunyuan_v1_moe",
    "HunYuanMoEV1ForCausalLM",
    DEFAULTS | {"num_experts": 1, "moe_topk": 1},
    (*RULES, ExpertLayers(("num_experts",), "moe_topk"), *SHARED_EXPERT),
    [names.having(EXPERT_MODULES) for names in (llama.SEPARATE_EXPERTS, llama.STACKED_EXPERTS)],
    FIXED,
    upgrade=without_lists,
    ships_code=True,
    harmless=["eod_token_id", "sep_token_id"],
    synonyms={"num_experts_per_tok": "moe_topk", "num_local_experts": "num_experts"},
)
