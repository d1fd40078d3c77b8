"""MPT: ALiBi, and no bias anywhere. Of the options of its makers' code, only those that transformers has are taken."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.positions import Alibi
from ..common.fields import Fields
from .base.family import Family
from .naming import QKV, Naming
from .rules import LAYER_NORM_AND_NO_GATE, Draft, Key, Requires, Rule, Section, WholeHeads, epsilon, positive, sizes


class MaxBias:
    def read(self, fields: Fields, draft: Draft) -> None:
        draft["attention.alibi"] = alibi = Alibi(fields.get("alibi_bias_max", positive, 8.0))
        if alibi != Alibi():
            draft.warn_of_transformers(
                f"{fields.origin} gives an alibi_bias_max of {alibi.max_bias:g}, which is used, as in MPT's own code. "
                f"transformers always takes 8: for its logits, add --set {fields.prefix}alibi_bias_max=8."
            )

    def write(self, config: Config) -> Mapping[str, Any]:
        return {"alibi_bias_max": round(config.first(Alibi).max_bias)}


SIZES = sizes("d_model", "n_layers", "n_heads", "max_seq_len")
SYNONYMS = {"hidden_size": "d_model", "num_hidden_layers": "n_layers", "num_attention_heads": "n_heads"}
SYNONYMS |= {"max_position_embeddings": "max_seq_len"}
DEFAULTS = {"d_model": 2048, "n_heads": 16, "n_layers": 24, "max_seq_len": 2048}
CLIP = Key("clip_qkv", "attention.qkv_clip", positive, optional=True)
NAMES = Naming(
    {
        "embed": "wte",
        "attn_norm": "norm_1",
        **dict.fromkeys(QKV, "attn.Wqkv"),
        "attn.o": "attn.out_proj",
        "mlp_norm": "norm_2",
        "mlp.up": "ffn.up_proj",
        "mlp.down": "ffn.down_proj",
        "final_norm": "norm_f",
        "head": "lm_head",
    },
    base="transformer.",
    layer="blocks.{}.",
)
ATTENTION: tuple[Rule, ...] = (
    CLIP,
    Key("softmax_scale", "attention.scale", positive, optional=True),
    MaxBias(),
    Requires("alibi", True, written=True),
    Requires("attn_type", "multihead_attention"),
    Requires("sliding_window_size", -1),
    *(Requires(key, False) for key in ("prefix_lm", "qk_ln", "qk_gn", "rope")),
)

MPT = Family(
    "mpt",
    "MptForCausalLM",
    DEFAULTS | {"vocab_size": 50368, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
    (
        *SIZES,
        epsilon("layer_norm_epsilon"),
        Section("attn_config", ATTENTION),
        Requires("expansion_ratio", 4),
        Requires("no_bias", True),
        Requires("norm_type", "low_precision_layernorm", also=("layernorm",)),
        WholeHeads(),
    ),
    [NAMES],
    LAYER_NORM_AND_NO_GATE | {"norm.bias": False, "mlp.activation": "gelu-erf"},
    ships_code=True,
    harmless=("emb_pdrop", "init_device", "embedding_fraction", "learned_pos_emb"),  # ALiBi overrules the last.
    synonyms=SYNONYMS,
)
