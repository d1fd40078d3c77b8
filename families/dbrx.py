"""DBRX: experts in three tall matrices, and a clamp on q, k and v."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.experts import Experts
from ..canonical.parts.rope import Rope
from ..common.errors import InputError
from ..common.fields import Fields
from . import mpt
from .base.family import Family
from .naming import QKV
from .naming.steps import FlattenExperts, Transpose
from .rules import Activation, Draft, Key, Requires, Rotary, Section, WholeHeads, Written, positive
from .rules.rope import rope_sections
from .rules.stated import is_stated


class NestedBase(Rotary):
    """The published config, and transformers 4, have the rope base in `attn_config`. transformers 5 ignores it."""

    def read(self, fields: Fields, draft: Draft) -> None:
        nested = fields.section("attn_config").get("rope_theta", positive, None)
        super().read(fields, draft)
        rope = draft["attention.rope"]
        if nested is None or nested == rope.theta:
            return
        if is_stated(fields, "rope_theta") or any(each.raw("rope_theta") for each in rope_sections(fields)):
            raise InputError(
                f"{fields.origin} gives attn_config.rope_theta as {nested}, which transformers 4 takes, and "
                f"rope_theta as {rope.theta}, which 5 takes. Give both the same value with --set."
            )
        draft["attention.rope"] = replace(rope, theta=nested)
        draft.warn_of_transformers(
            f"{fields.origin} gives its rope base of {nested:g} only in attn_config. It is used, "
            f"but transformers 5 would take {rope.theta:g} from that file."
        )


class ExpertWeights:
    """They are divided by their p-norm, or by nothing. Only a p of 1 is modelled."""

    KEY = "moe_normalize_expert_weights"

    def read(self, fields: Fields, draft: Draft) -> None:
        Requires(self.KEY, 1).read(fields, draft)
        draft["experts.router.renormalize"] = fields.raw(self.KEY) is not None

    def write(self, config: Config) -> Mapping[str, Any]:
        return {self.KEY: 1.0 if config.first(Experts).router.renormalize else None}


ATTENTION = Section(
    "attn_config",
    (Key("kv_n_heads", "attention.kv_heads"), mpt.CLIP, Written("rope_theta", lambda config: config.first(Rope).theta)),
    {"kv_n_heads": 1},
)
FEED_FORWARD = Section(
    "ffn_config",
    (
        Key("ffn_hidden_size", "mlp.width"),
        Key("moe_num_experts", "experts.count"),
        Key("moe_top_k", "experts.active"),
        ExpertWeights(),
        Section("ffn_act_fn", [Activation("name")], {"name": "silu"}),
    ),
    {"ffn_hidden_size": 3584, "moe_num_experts": 4, "moe_top_k": 1, ExpertWeights.KEY: 1.0},
)
NAMES = mpt.NAMES.having(
    {
        **{name: f"norm_attn_norm.{mpt.NAMES.modules[name]}" for name in ("attn_norm", *QKV, "attn.o", "mlp_norm")},
        "mlp.router": "ffn.router.layer",
        "mlp.experts.gate": "ffn.experts.mlp.w1",
        "mlp.experts.up": "ffn.experts.mlp.v1",
        "mlp.experts.down": "ffn.experts.mlp.w2",
    },
    Transpose(("mlp.experts.down",)),
    FlattenExperts(),
)

DBRX = Family(
    "dbrx",
    "DbrxForCausalLM",
    mpt.DEFAULTS | {"vocab_size": 32000, "rope_theta": 1e4},
    (
        *mpt.SIZES,
        Requires("tie_word_embeddings", False),
        ATTENTION,
        NestedBase(),
        FEED_FORWARD,
        WholeHeads(),
    ),
    [NAMES],
    {"norm.kind": "layer", "norm.bias": False},
    ships_code=True,
    harmless=["emb_pdrop"],
    synonyms=mpt.SYNONYMS,
)
