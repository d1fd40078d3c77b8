"""MiniCPM 3: latent attention, with scales on the embeddings, the sublayers and the logits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..canonical.config import Config
from ..common.fields import Fields, count
from . import deepseek, llama
from .base.family import Family
from .rules import Draft, Key, changed, flag, positive


class Scales:
    """They are stated for a model of one layer, and of another width. Null is no scale."""

    def read(self, fields: Fields, draft: Draft) -> None:
        root, width = draft["layers"] ** 0.5, draft["hidden_size"]
        draft["wiring.scale"] = fields.get("scale_depth", positive, root) / root
        draft["head.scale"] = fields.get("dim_model_base", count, width) / width

    def write(self, config: Config) -> Mapping[str, Any]:
        return {
            "scale_depth": float(f"{config.wiring.scale * len(config.layers) ** 0.5:.12g}"),
            "dim_model_base": round(config.head.scale * config.hidden_size),
        }


def with_value_size(fields: Fields) -> Fields:
    """Unless it is stated, the values' heads share out the hidden size."""
    size = fields.get("hidden_size", count, 2560) // fields.get("num_attention_heads", count, 40)
    return changed(fields, {"v_head_dim": fields.get("v_head_dim", count, size)})


MINICPM3 = Family(
    "minicpm3",
    "MiniCPM3ForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 73448, "hidden_size": 2560, "intermediate_size": 6400, "num_hidden_layers": 62}
    | {"num_attention_heads": 40, "num_key_value_heads": 40, "max_position_embeddings": 32768, "rms_norm_eps": 1e-5}
    | {"kv_lora_rank": 256, "q_lora_rank": 768, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32}
    | {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 256, "tie_word_embeddings": True},
    (*deepseek.DECODER, *flag("mlp_bias", "mlp.bias"), Key("scale_emb", "embedding.scale", positive), Scales()),
    [llama.NAMES.having(deepseek.MODULES)],
    deepseek.FIXED,
    upgrade=with_value_size,
    ships_code=True,
    harmless=["head_dim"],  # transformers overwrites it
)
