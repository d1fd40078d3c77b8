"""OPT, whose 350m size is post-norm and embeds in fewer dimensions than it computes in."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..canonical.config import Config
from ..common.fields import Fields, boolean, count
from . import llama
from .base.family import Family
from .naming.steps import OffsetPositions
from .rules import ALL_BIASES, Activation, Draft, Key, flag


class Structure:
    def read(self, fields: Fields, draft: Draft) -> None:
        before = fields.get("do_layer_norm_before", boolean)
        width = fields.get("word_embed_proj_dim", count, None)
        draft["wiring.placement"] = "pre" if before else "post"
        draft["final_norm"] = not fields.get("_remove_final_layer_norm", boolean, False) and before
        draft["embedding.projected_from"] = None if width == draft["hidden_size"] else width

    def write(self, config: Config) -> Mapping[str, Any]:
        before = config.wiring.placement == "pre"
        return {
            "do_layer_norm_before": before,
            "_remove_final_layer_norm": before and config.final_norm is None,
            "word_embed_proj_dim": config.embedding.projected_from or config.hidden_size,
        }


NAMES = llama.NAMES.having(
    {
        "embed": "decoder.embed_tokens",
        "positions": "decoder.embed_positions",
        "project_in": "decoder.project_in",
        "attn_norm": "self_attn_layer_norm",
        "attn.o": "self_attn.out_proj",
        "mlp_norm": "final_layer_norm",
        "mlp.up": "fc1",
        "mlp.down": "fc2",
        "final_norm": "decoder.final_layer_norm",
        "project_out": "decoder.project_out",
    }
)
NAMES = replace(NAMES, layer="decoder.layers.{}.", steps=[OffsetPositions(2)], buffers=r"decoder\.version")

OPT = Family(
    "opt",
    "OPTForCausalLM",
    {"vocab_size": 50272, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "ffn_dim": 3072}
    | {"max_position_embeddings": 2048, "activation_function": "relu"}
    | dict.fromkeys(("do_layer_norm_before", "enable_bias", "tie_word_embeddings"), True),
    (
        *llama.SIZES,
        Key("ffn_dim", "mlp.width"),
        Activation("activation_function"),
        *flag("enable_bias", *ALL_BIASES),
        Structure(),
    ),
    [NAMES, NAMES.having({"final_norm": "decoder.layer_norm"})],  # The first conversions kept metaseq's name.
    {"norm.kind": "layer", "mlp.gated": False, "embedding.learned_positions": True},
    harmless=("dropout", "layerdrop", "init_std"),
)
