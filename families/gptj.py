"""GPT-J: attention and MLP side by side, and rope on neighbouring channels of a part of each head."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.rope import Rope
from ..common.fields import Fields, count
from . import gpt
from .base.family import Family
from .naming.steps import InterleaveRope
from .rules import LAYER_NORM_AND_NO_GATE, Draft, WholeHeads


class RotaryWidth:
    def read(self, fields: Fields, draft: Draft) -> None:
        draft["attention.rope"] = Rope(1e4, fields.get("rotary_dim", count, draft.head_dim))

    def write(self, config: Config) -> Mapping[str, Any]:
        return {"rotary_dim": config.first(Rope).dims}


NAMES = replace(
    gpt.NAMES.having(
        {f"attn.{name}": f"attn.{name}_proj" for name in "qkv"}
        | {"attn.o": "attn.out_proj", "mlp.up": "mlp.fc_in", "mlp.down": "mlp.fc_out"}
    ),
    steps=[InterleaveRope()],
    buffers=r"attn\.(masked_)?bias|embed_positions",
)

GPTJ = Family(
    "gptj",
    "GPTJForCausalLM",
    {"vocab_size": 50400, "n_positions": 2048, "n_embd": 4096, "n_layer": 28, "n_head": 16, "rotary_dim": 64}
    | {"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5},
    (*gpt.RULES, *gpt.MLP, RotaryWidth(), WholeHeads()),
    [NAMES],
    LAYER_NORM_AND_NO_GATE | {"wiring.placement": "parallel", "mlp.bias": True, "head.bias": True},
    synonyms=gpt.SYNONYMS,
)
