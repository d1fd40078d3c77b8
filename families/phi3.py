"""Phi-3, and Phi-4, which has its model type."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..canonical.config import Config
from . import llama
from .base.family import Family
from .naming import QKV
from .rules import Window
from .rules.rope import Rotary
from .rules.rope_scaling import ORIGINAL


class LongRope(Rotary):
    """transformers 4 takes exactly three keys in this family's `rope_scaling`."""

    def write(self, config: Config) -> Mapping[str, Any]:
        values = {ORIGINAL: config.context, **super().write(config)}
        if scaling := values["rope_scaling"]:
            factors = {key: scaling.get(key) for key in ("short_factor", "long_factor")}
            values["rope_scaling"] = {"type": scaling["rope_type"], **factors}
        return values


KINDS = {"default": "default", **dict.fromkeys(("longrope", "su", "yarn"), "longrope")}

PHI3 = Family(
    "phi3",
    "Phi3ForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5}
    | {"max_position_embeddings": 4096, ORIGINAL: 4096},
    (*llama.ALL_BUT_ROPE, LongRope(partial=True, kinds=KINDS), Window()),
    [llama.NAMES.having(dict.fromkeys(QKV, "self_attn.qkv_proj") | llama.FUSED_MLP)],
    ships_code=True,
)
